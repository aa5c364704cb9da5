"""The commands that gin configures: their flags, their processes, and running them."""

import argparse
import contextlib
import os
import pathlib
import re
from typing import Any

import gin
import jax

from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.cli.eval import run_evaluation
from t5x_metrics._src.cli.infer import run_inference
from t5x_metrics._src.cli.train import run_training
from t5x_metrics._src.interop.gin import files as gin_files
from t5x_metrics._src.interop.gin.checks import check_config

COMMANDS: dict[str, tuple[Any, str]] = {
    "train": (run_training, "train a model, or resume the run in MODEL_DIR"),
    "eval": (run_evaluation, "evaluate a checkpoint, or all of a run's"),
    "infer": (run_inference, "write predictions for inputs that have no targets"),
}
_CACHE_BYTES = 2**30


def add_commands(commands: Any) -> None:
    for name, (_, summary) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog="--gin.NAME=value sets a macro or a binding, after files and --gin_bindings.",
            allow_abbrev=False,
        )
        add = command.add_argument
        for flag, metavar, text in [
            ("--gin_file", "FILE", "a gin file, or a shipped one's bare name; later ones win"),
            ("--gin_search_paths", "DIRS", "comma-separated folders of gin files and modules"),
            ("--gin_bindings", "BINDING", "a line of gin"),
        ]:
            add(flag, action="append", default=[], metavar=metavar, help=f"{text} (repeatable)")
        add("--coordinator_address", metavar="HOST:PORT", help="where process 0 listens")
        add("--process_count", type=int, metavar="N", help="how many processes run together")
        add("--process_index", type=int, metavar="I", help="this one, from 0")
        add("--multiprocess", action="store_true", help="take those three from the cluster")
        timeout = "seconds until a silent process counts as dead (default: 60)"
        add("--process_timeout", type=int, default=60, metavar="S", help=timeout)
        command.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    command, base_file = COMMANDS[flags.command][0], f"{flags.command}.gin"
    bindings = flags.gin_bindings + [gin_files.flag_to_binding(*pair) for pair in flags.overrides]
    _join_processes(flags)  # First: a module that gin imports may already use the devices.
    _keep_compiled_programs()
    search_paths = [path for paths in flags.gin_search_paths for path in paths.split(",")]
    gin_files.parse(flags.gin_file, search_paths, bindings)
    check_config(command, base_file, [binding.partition("=")[0].strip() for binding in bindings])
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
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = pathlib.Path(root, "t5x_metrics", "jax")
    with contextlib.suppress(OSError):  # A home that cannot be written to only costs time.
        folder.mkdir(parents=True, exist_ok=True)
        config.update("jax_compilation_cache_dir", str(folder))
        config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
