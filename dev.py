#!/usr/bin/env python3
"""Development tasks. Needs only Python and pip: `python3 dev.py --help` lists them."""

import sys

if __name__ == "__main__":
    if sys.version_info < (3, 10):
        sys.exit("dev.py needs Python 3.10 or later.")
    from tools.tasks import main

    sys.exit(main())
