"""seqio tasks, users' files, batches and evaluation. The only part that imports TensorFlow."""

from t5x_metrics.tasks import _tensorflow
from t5x_metrics.tasks._batches import train_batches
from t5x_metrics.tasks._evaluator import TaskEvaluator
from t5x_metrics.tasks._text_tasks import file_task
from t5x_metrics.tasks._vocabulary import load_vocabulary

_tensorflow.keep_off_accelerators()

__all__ = ["TaskEvaluator", "file_task", "load_vocabulary", "train_batches"]
