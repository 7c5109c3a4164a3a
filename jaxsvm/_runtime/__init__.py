"""How code runs: records, the two executors, float64, devices, compiled programs and threads."""
