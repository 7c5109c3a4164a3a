"""What every layer needs from JAX: records, float64, the device and collectives."""
