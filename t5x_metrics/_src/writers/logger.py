"""The ready-made writer for a loop of your own."""

from etils import epath

from t5x_metrics._src.writers.jsonl import JsonlWriter
from t5x_metrics._src.writers.multi import MultiWriter
from t5x_metrics._src.writers.tensorboard import TensorBoardWriter
from t5x_metrics._src.writers.terminal import TerminalWriter


def create_logger(log_dir: epath.PathLike | None, enable: bool = True) -> MultiWriter:
    """Returns a background writer to the terminal and, if `enable`, to TensorBoard and JSONL.

    >>> logger = create_logger("runs/unused", enable=False)
    >>> logger.write_scalars(1, {"loss": 0.5}); logger.close()
    step 1  loss 0.5
    """
    if not enable:
        return MultiWriter([TerminalWriter()])
    if log_dir is None:
        raise ValueError("`create_logger` needs a `log_dir`, or `enable=False`.")
    return MultiWriter([TerminalWriter(), TensorBoardWriter(log_dir), JsonlWriter(log_dir)])
