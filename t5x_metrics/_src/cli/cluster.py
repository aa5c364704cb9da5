"""Joins the processes of one command, from its flags or from their launcher."""

import argparse
import contextlib
import re

import jax

from t5x_metrics._src.base.watchdog import ending_a_stall
from t5x_metrics._src.cli.flags import STALL_SECONDS

_ALL_THREE = "--coordinator_address, --process_count and --process_index"


def join_processes(flags: argparse.Namespace) -> None:
    address = flags.coordinator_address
    given = [address, flags.process_count, flags.process_index]
    detects = flags.multiprocess or flags.cluster is not None
    if not detects and given == [None] * 3:
        return
    if not detects and None in given:
        raise ValueError(
            f"Give all of {_ALL_THREE}, or --multiprocess to take the missing ones from Slurm, "
            "Open MPI or a TPU pod."
        )
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise ValueError(f"--coordinator_address must be HOST:PORT, not {address!r}.")
    is_loopback = address is not None and address.startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            address,
            flags.process_count,
            flags.process_index,
            cluster_detection_method=flags.cluster if detects else "deactivate",
            heartbeat_timeout_seconds=flags.process_timeout,
            coordinator_bind_address=address if is_loopback else None,
        )
    except (KeyError, ValueError) as error:
        if None not in given:
            raise
        raise ValueError(
            f"--multiprocess cannot tell this process's place in a cluster ({error}). Start the "
            f"command with `srun` or `mpirun`, or give {_ALL_THREE}."
        ) from error


def watching_for_a_stall(flags: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    """A process that is alone holds up no others, so it is watched only if that is asked for."""
    seconds = flags.stall_timeout
    if seconds is None and jax.distributed.is_initialized():
        seconds = STALL_SECONDS
    return ending_a_stall(seconds) if seconds else contextlib.nullcontext()
