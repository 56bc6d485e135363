import sys

from kernelgauge.cli.main import main

sys.exit(main())
