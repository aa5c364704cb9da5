"""`python -m t5x_metrics`."""

import sys

from t5x_metrics._src.cli.launch import launch

if __name__ == "__main__":
    sys.exit(launch())
