"""The command line, and what its gin files configure."""

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.cli.configurables import (
        DataConfig,
        checkpoint_model,
        run_evaluation,
        run_inference,
        run_scoring,
        run_training,
    )
    from t5x_metrics._src.cli.main import main

__all__ = [
    "DataConfig",
    "checkpoint_model",
    "main",
    "run_evaluation",
    "run_inference",
    "run_scoring",
    "run_training",
]
