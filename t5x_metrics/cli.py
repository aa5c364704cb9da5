"""The command line, and what its gin files configure."""

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.cli.checkpoint_model import checkpoint_model
    from t5x_metrics._src.cli.data.config import DataConfig
    from t5x_metrics._src.cli.eval import run_evaluation
    from t5x_metrics._src.cli.infer import run_inference
    from t5x_metrics._src.cli.main import main
    from t5x_metrics._src.cli.score import run_scoring
    from t5x_metrics._src.cli.train import run_training

__all__ = [
    "DataConfig",
    "checkpoint_model",
    "main",
    "run_evaluation",
    "run_inference",
    "run_scoring",
    "run_training",
]
