"""`python -m georeason.cli`."""

import sys

from georeason.cli import main

if __name__ == "__main__":
    sys.exit(main())
