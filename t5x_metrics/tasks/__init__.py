"""Batches and evaluation from seqio tasks. Using any of these names imports TensorFlow."""

import sys

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.interop.seqio.batches import train_batches
    from t5x_metrics._src.interop.seqio.task_evaluator import TaskEvaluator
    from t5x_metrics._src.interop.seqio.text_tasks import file_task
    from t5x_metrics._src.interop.seqio.vocabulary import load_vocabulary

__all__ = ["TaskEvaluator", "file_task", "load_vocabulary", "train_batches"]

if "tensorflow" in sys.modules:  # Loading the adapter keeps it off the GPUs, if it is not too late.
    import t5x_metrics._src.interop.seqio  # noqa: F401
