import sys

from clio_ml.cli import main

sys.exit(main())
