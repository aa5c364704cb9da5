"""Settings for the tests and the doctests. Subprocesses inherit them."""

import importlib.util
import os

import hypothesis

os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="4",
    TF_CPP_MIN_LOG_LEVEL="3",
    # The trackers stay on this machine.
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# Its doctests need T5X. The tests in tests/t5x_plugin skip, and say so.
collect_ignore = [] if importlib.util.find_spec("t5x") else ["t5x_metrics/t5x_plugin"]
collect_ignore.append("tests/t5x_plugin/user.py")
