"""`python -m infini` is the `infini` command."""

import sys

from infini.cli import main

if __name__ == "__main__":
    sys.exit(main())
