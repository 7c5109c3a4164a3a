"""`python -m jaxsvm`."""

import sys

from jaxsvm._cli import main

if __name__ == "__main__":
    sys.exit(main())
