"""The Weights & Biases back end."""

import functools
import math
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.metrics.histogram import Buckets
from t5x_metrics._src.writers.writer import (
    Writer,
    first_process_only,
    read_run_id,
    require_extra,
    save_run_id,
    to_buckets,
    to_numbers,
    to_pixels,
    with_step_free,
)

# The exit codes that W&B itself records for an exception and for Ctrl-C.
_FAILED, _KILLED = 1, 255
# By itself W&B also uploads the command line, all that is printed, the code and its git remote.
_ONLY_LOGS = {"console": "off", "x_disable_meta": True, "disable_git": True, "disable_code": True}


@first_process_only
class WandbWriter(Writer):
    """Writes to one Weights & Biases run, opened at the first write. Needs the `wandb` extra.

    Args:
      log_dir: keeps the run's id, so that a restart continues the same run.
      **init_options: passed to `wandb.init`, such as `project` or `mode`. Unless its `settings`
        ask for them, W&B gets neither the command line, nor what is printed, nor the code.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as log_dir:
    ...     writer = WandbWriter(log_dir, mode="offline")
    ...     writer.write_scalars(1, {"loss": 0.5})
    ...     writer.close()
    """

    def __init__(self, log_dir: epath.PathLike, **init_options: Any) -> None:
        self._wandb = require_extra("wandb")
        self._log_dir = to_path(log_dir)
        self._options = init_options
        self._exit_code = 0

    @functools.cached_property
    def _run(self) -> Any:
        path = self._log_dir / "wandb_run_id"
        run_id = read_run_id(path)
        if run_id is None:
            run_id = uuid.uuid4().hex
            save_run_id(path, run_id)
        defaults = {
            "id": run_id,
            "name": self._log_dir.name,
            # W&B's service is another process, which may have another working folder.
            "dir": os.path.abspath(self._log_dir) if is_local(self._log_dir) else None,
            "resume": "allow",
            "reinit": "create_new",
        }
        own = self._options.get("settings") or {}
        if isinstance(own, self._wandb.Settings):
            own = {name: getattr(own, name) for name in own.model_fields_set}
        run = self._wandb.init(**(defaults | self._options | {"settings": _ONLY_LOGS | own}))
        # W&B's own step may never go back, as it does after a restart.
        run.define_metric("*", step_metric="step")
        return run

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        self._log(step, to_numbers(scalars))

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        self._log(step, texts)

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        pictures = {
            tag: [self._wandb.Image(image) for image in to_pixels(batch)]
            for tag, batch in images.items()
        }
        self._log(step, pictures)

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        counted = to_buckets(arrays, num_buckets)
        self._log(step, {tag: self._histogram(buckets) for tag, buckets in counted.items()})

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        self._run.config.update(dict(hparams), allow_val_change=True)

    def note_failure(self, error: BaseException) -> None:
        self._exit_code = _FAILED if isinstance(error, Exception) else _KILLED

    def close(self) -> None:
        if "_run" in vars(self):  # It was opened.
            self._run.finish(exit_code=self._exit_code)
            del self._run  # A finished run takes no more, so the next write opens it again.
        self._exit_code = 0

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        self._run.log({**with_step_free(values), "step": int(step)})

    def _histogram(self, buckets: Buckets) -> Any:
        """Joins neighbouring buckets where there are more than W&B takes."""
        size = len(buckets.value)
        starts = np.arange(0, size, math.ceil(size / self._wandb.Histogram.MAX_LENGTH))
        counts = np.add.reduceat(buckets.value, starts)
        edges = buckets.edges[np.append(starts, size)]
        return self._wandb.Histogram(np_histogram=(counts, edges))
