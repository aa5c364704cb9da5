"""The MLflow back end."""

import functools
import re
import time
from collections.abc import Mapping
from typing import Any

from etils import epath

from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.writers.media import to_pixels
from t5x_metrics._src.writers.trackers import remembered_run_id, require_extra
from t5x_metrics._src.writers.writer import Writer, first_process_only, to_numbers


@first_process_only
class MlflowWriter(Writer):
    """Writes to one MLflow run, opened at the first write. Needs the `mlflow` extra.

    Texts and images become artifacts. MLflow has no histograms. Characters that it refuses in a
    name become `_`.

    Args:
      log_dir: keeps the run's id, so that a restart continues the same run.
      experiment: created if it does not exist.
      tracking_uri: the store or server; by default MLflow's own setting.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as log_dir:
    ...     writer = MlflowWriter(log_dir, tracking_uri=f"sqlite:///{log_dir}/mlflow.db")
    ...     writer.write_scalars(1, {"loss": 0.5})
    ...     writer.close()
    """

    def __init__(
        self,
        log_dir: epath.PathLike,
        *,
        experiment: str = "Default",
        tracking_uri: str | None = None,
    ) -> None:
        self._mlflow = require_extra("mlflow")
        self._log_dir = to_path(log_dir)
        self._experiment = experiment
        self._tracking_uri = tracking_uri

    @functools.cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._tracking_uri)

    @functools.cached_property
    def _run_id(self) -> str:
        def create() -> str:
            found = self._client.get_experiment_by_name(self._experiment)
            key = found.experiment_id if found else self._client.create_experiment(self._experiment)
            return self._client.create_run(key, run_name=self._log_dir.name).info.run_id

        run_id = remembered_run_id(self._log_dir / "mlflow_run_id", create)
        self._client.update_run(run_id, status="RUNNING")
        return run_id

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            self._mlflow.entities.Metric(_name(tag), float(x), now, int(step))
            for tag, x in to_numbers(scalars).items()
        ]
        self._client.log_batch(self._run_id, metrics=metrics)

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        for tag, text in texts.items():
            self._client.log_text(self._run_id, text, f"{_name(tag)}/{step}.txt")

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        for tag, batch in images.items():
            for index, image in enumerate(to_pixels(batch)):
                self._client.log_image(self._run_id, image, f"{_name(tag)}/{step}-{index}.png")

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        # A parameter can never change, so a restart's new value becomes a tag.
        known = self._client.get_run(self._run_id).data.params
        params, tags = [], []
        for key, value in hparams.items():
            name, text = _name(key), str(value)
            if name not in known:
                params.append(self._mlflow.entities.Param(name, text))
            elif known[name] != text:
                tags.append(self._mlflow.entities.RunTag(name, text))
        self._client.log_batch(self._run_id, params=params, tags=tags)

    def close(self) -> None:
        if "_run_id" in vars(self):  # It was opened.
            self._client.set_terminated(self._run_id)


def _name(tag: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", tag)
