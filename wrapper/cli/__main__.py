import sys

from wrapper.cli.main import main

sys.exit(main())
