from t5x_metrics._src.interop.seqio.converters import converter_for
from t5x_metrics._src.interop.seqio.tasks import TaskOrMixture, find, subtasks

__all__ = ["TaskOrMixture", "converter_for", "find", "subtasks"]
