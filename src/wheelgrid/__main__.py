import sys

from wheelgrid.cli import main

sys.exit(main())
