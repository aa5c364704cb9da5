"""Hooks, with T5X's names and signatures. Each has a file here, and its name in `training.py`."""
