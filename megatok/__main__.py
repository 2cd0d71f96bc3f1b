"""`python -m megatok`, which is how torchrun starts the command."""

import sys

from megatok.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
