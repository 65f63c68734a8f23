import sys

from ckw.cli import main

sys.exit(main())
