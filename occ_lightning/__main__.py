"""The entry point of `python -m occ_lightning`, which is equivalent to `occ`."""

import sys

from occ_lightning.cli import main

if __name__ == "__main__":
    sys.exit(main())
