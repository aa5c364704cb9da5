"""Compares all that two runs have left, for `faults.py`."""

import json
import pickle
import sys
import types

from benchmarks.fault_job import Failure, call_in_fork
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.base.trees import by_name
from t5x_metrics._src.runs.arrays import read_to_host
from t5x_metrics._src.runs.checkpoints import read_header, saved_steps

# TensorBoard's switch for reading without TensorFlow, whose threads a fork would not have.
sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("notf"))
COLLECTIONS = ("train", "training_eval/dev", "inference_eval/dev")


def is_timing(tag):
    return tag.startswith(("timing/", "_hparams_"))  # The latter hold the time of each start.


class TensorBoard:
    """TensorBoard's own reader, which remembers what it has read as a running one does."""

    def __init__(self, run, *, purges):
        from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

        self._readers = {
            name: EventAccumulator(str(run / name), {"tensors": 0}, purge_orphaned_data=purges)
            for name in COLLECTIONS
        }

    def reload(self):
        for reader in self._readers.values():
            if to_path(reader.path).exists():
                reader.Reload()

    def values(self):
        self.reload()
        return {
            f"TensorBoard {name}/{tag}": [
                (event.step, event.tensor_proto.SerializeToString())
                for event in reader.Tensors(tag)
            ]
            for name, reader in self._readers.items()
            for tag in reader.Tags()["tensors"]
            if not is_timing(tag)
        }


def results_of(run, scratch):
    """The bits of each array in the last checkpoint, each log and each file of examples."""
    results = TensorBoard(run, purges=False).values()  # A step that is there twice shows twice.
    for path in [*run.glob("train/*.jsonl"), *run.glob("*_eval/**/*.jsonl")]:
        rows = map(json.loads, path.read_text().splitlines())
        results[str(path.relative_to(run))] = [
            {tag: value for tag, value in row.items() if not is_timing(tag)} for row in rows
        ]

    def read_arrays():
        directory = to_path(run / "checkpoints")
        checkpoint = directory / str(saved_steps(directory)[-1])
        state = by_name(read_to_host(checkpoint, read_header(checkpoint)["arrays"]))
        bits = {f"step {checkpoint.name}: {name}": x.tobytes() for name, x in state.items()}
        scratch.write_bytes(pickle.dumps(bits))

    call_in_fork(read_arrays)
    return results | pickle.loads(scratch.read_bytes())


def require_same(found, expected, what):
    names = sorted(name for name in {*found, *expected} if found.get(name) != expected.get(name))
    if names:
        raise Failure(f"{what} differs from the unbroken run in {len(names)} of: {names[:8]}")
