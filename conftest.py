"""Settings for the tests and the doctests. Subprocesses inherit them."""

import gc
import importlib.util
import os
import re
import signal
import tempfile

import hypothesis
import pytest

os.environ.update(
    JAX_NUM_CPU_DEVICES="4",
    TF_CPP_MIN_LOG_LEVEL="3",
    # The trackers stay on this machine.
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
)
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Tests of a mesh need its four devices.
# Most of the tests' time is compiling. Those that need fast or final code ask for `optimised`.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")

# Our caches go to a folder that ends with the tests. Downloaded models stay in the user's.
_users_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
os.environ.setdefault("HF_HOME", os.path.join(_users_cache, "huggingface"))
_cache = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache.name
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # Else it is the user's, or the first process's.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(_cache.name, "jax")
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**30)  # With a limit, JAX locks it.

gc.set_threshold(50_000)  # As the command does: tracing makes many objects, which live on.

# Under nohup, the commands that the tests start would inherit an ignored SIGHUP, and respect that.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# Without T5X, some modules cannot be searched for doctests.
collect_ignore = ["tests/t5x_plugin/user.py", "tests/fixtures"]
if not importlib.util.find_spec("t5x"):
    _IMPORT_T5X = ("adapt", "bindings", "trainer")
    collect_ignore += [f"t5x_metrics/_src/interop/t5x/{name}.py" for name in _IMPORT_T5X]

_HUB_NAME = re.compile(r"""["'=](google|google-t5|distilbert|openai-community|HuggingFaceTB)/""")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """A doctest cannot carry a mark, so it is `online` if its examples name a model of the hub."""
    for item in items:
        examples = item.dtest.examples if isinstance(item, pytest.DoctestItem) else []
        if any(_HUB_NAME.search(example.source) for example in examples):
            item.add_marker(pytest.mark.online)


@pytest.fixture(scope="module")
def optimised():
    """Compiles as for users: a compiler that reordered sums would undo their compensation."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    yield
    jax.config.update("jax_disable_most_optimizations", before)
