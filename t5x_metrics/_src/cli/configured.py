"""Runs the commands that gin configures, on one process or several."""

import argparse
import re
from typing import Any

import gin
import jax

from t5x_metrics import cli
from t5x_metrics._src.base.cache import cache_folder
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.interop.gin import files as gin_files
from t5x_metrics._src.interop.gin.checks import check_config

_FUNCTIONS = {"train": "run_training", "eval": "run_evaluation", "infer": "run_inference"}
_CACHE_BYTES = 2**30


def run(flags: argparse.Namespace) -> None:
    bindings = flags.gin_bindings + [gin_files.flag_to_binding(*pair) for pair in flags.overrides]
    _join_processes(flags)  # First: a module that gin imports may already use the devices.
    _keep_compiled_programs()
    search_paths = [path for paths in flags.gin_search_paths for path in paths.split(",")]
    gin_files.parse(flags.gin_file, search_paths, bindings)
    command = getattr(cli, _FUNCTIONS[flags.command])
    flagged = [binding.partition("=")[0].strip() for binding in bindings]
    check_config(command, f"{flags.command}.gin", flagged)
    result = gin.get_configurable(command)()
    gather(None)  # No process leaves while another still writes.
    if getattr(result, "diverged", False):
        raise ValueError(
            "Training ended on values that are not finite. Check the data at the step named "
            "above, or start a new MODEL_DIR from this run with a lower LEARNING_RATE."
        )


def _join_processes(flags: argparse.Namespace) -> None:
    given = [flags.coordinator_address, flags.process_count, flags.process_index]
    if not flags.multiprocess and given == [None] * 3:
        return
    if not flags.multiprocess and None in given:
        raise ValueError(
            "Give all of --coordinator_address, --process_count and --process_index, or "
            "--multiprocess to take the missing ones from Slurm, Open MPI or a TPU pod."
        )
    address = flags.coordinator_address
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise ValueError(f"--coordinator_address must be HOST:PORT, not {address!r}.")
    is_loopback = address is not None and address.startswith(("127.", "localhost:", "[::1]:"))
    jax.distributed.initialize(
        address,
        flags.process_count,
        flags.process_index,
        cluster_detection_method=None if flags.multiprocess else "deactivate",
        heartbeat_timeout_seconds=flags.process_timeout,
        coordinator_bind_address=address if is_loopback else None,
    )


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, so that the next start compiles nothing.

    Several processes need a folder that they share, which only the user knows.
    """
    config: Any = jax.config
    if jax.distributed.is_initialized():
        if jax.default_backend() == "cpu":  # With JAX 0.12.1 they hang in a cached program.
            config.update("jax_enable_compilation_cache", False)
        return
    if config.jax_compilation_cache_dir is not None or not config.jax_enable_compilation_cache:
        return
    if folder := cache_folder("jax"):
        config.update("jax_compilation_cache_dir", str(folder))
        config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
