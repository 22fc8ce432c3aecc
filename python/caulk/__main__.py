"""`python -m caulk` is the `caulk` command."""

import sys

from caulk._cli import main

sys.exit(main())
