"""`python -m hipgraph`."""

import sys

from hipgraph.cli import main

sys.exit(main())
