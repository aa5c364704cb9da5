"""The shipped gin files. This file lets gin find them as `t5x_metrics/configs/<name>`."""
