import sys

from stepgraph.cli.main import main

sys.exit(main())
