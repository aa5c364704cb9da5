"""`python -m t5x_metrics`."""

import sys

from t5x_metrics.cli import main

if __name__ == "__main__":
    sys.exit(main())
