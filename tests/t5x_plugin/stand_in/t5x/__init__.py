"""A stand-in for as much of T5X's interface as the plugin touches, private names included.

It has none of T5X's code. test_contract.py runs against either, which keeps the two alike.
"""

from t5x import losses, models, optimizers, partitioning, train_state, trainer, utils

__all__ = ["losses", "models", "optimizers", "partitioning", "train_state", "trainer", "utils"]
