"""Metrics of predicted text, and their error bars. `tasks` and `reports` use them by name."""
