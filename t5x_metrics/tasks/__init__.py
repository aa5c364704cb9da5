"""Batches and evaluation from seqio tasks. These names need the extra `seqio`, and import it."""

import importlib.util
import sys

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.interop.seqio.batches import train_batches
    from t5x_metrics._src.interop.seqio.evaluator import TaskEvaluator
    from t5x_metrics._src.interop.seqio.file_tasks import file_task
    from t5x_metrics._src.interop.seqio.vocabulary import load_vocabulary

__all__ = ["TaskEvaluator", "file_task", "load_vocabulary", "train_batches"]

# Loading the adapter keeps TensorFlow off the GPUs, if it is not too late.
if "tensorflow" in sys.modules and importlib.util.find_spec("seqio"):
    import t5x_metrics._src.interop.seqio  # noqa: F401
