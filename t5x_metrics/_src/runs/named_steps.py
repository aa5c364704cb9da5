"""`RUN@100` and `RUN@best`, which name a step of a run."""

import bisect
import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from etils import epath

from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs.layout import CHECKPOINTS


class Best(NamedTuple):
    step: int
    score_name: str  # As in `max dev/accuracy`.


def folder_and_step(path: epath.PathLike) -> tuple[epath.Path, int | None]:
    """A path that exists is itself, and one whose part before the `@` does not may be a hub's."""
    name = os.fspath(path)
    match = re.fullmatch(r"(?P<run>.+)@(?P<step>[0-9]+|best)/?", name)
    if match is None or to_path(name).exists() or not to_path(match["run"]).exists():
        return to_path(name), None
    run = to_path(match["run"])
    return run, best_checkpoint(run).step if match["step"] == "best" else int(match["step"])


def best_between_breaks(
    scores_by_step: Mapping[int, Mapping[str, float]], name: str, breaks: Sequence[int]
) -> dict[int, int]:
    """By the number of breaks before it, the earliest step with the lowest score but NaN."""
    best: dict[int, tuple[float, int]] = {}
    for step, scores in scores_by_step.items():
        score = _score_named(name, scores)
        stretch = bisect.bisect_left(breaks, step)
        if not math.isnan(score):
            best[stretch] = min((score, step), best.get(stretch, (score, step)))
    return {stretch: step for stretch, (_, step) in best.items()}


def _score_named(name: str, scores: Mapping[str, float]) -> float:
    """A score that was stored under the other mode, as `min dev/f1`, has the other sign."""
    mode, _, metric = name.partition(" ")
    other_mode = "min" if mode == "max" else "max"
    return scores.get(name, -scores.get(f"{other_mode} {metric}", math.nan))


def best_checkpoint(run: epath.Path) -> Best:
    """By the score that ranked a checkpoint most recently."""
    # These import JAX, which reading a run's logs does without.
    from t5x_metrics._src.runs.checkpoints import read_header, require_none_lost, saved_steps

    directory = run if run.name == CHECKPOINTS and saved_steps(run) else run / CHECKPOINTS
    require_none_lost(directory)
    headers = {}
    for step in saved_steps(directory):
        with contextlib.suppress(FileNotFoundError):  # A live run has just removed it.
            headers[step] = read_header(directory / str(step))
    scores = {step: header["scores"] for step, header in headers.items() if header["scores"]}
    if not scores:
        raise ValueError(
            f"{run} has no best checkpoint, because none is ranked. Name a step, as in {run}@100, "
            "or train with `keep_best`, as in --gin.train.keep_best=\"('dev', 'loss')\"."
        )
    latest = max(scores)
    name = list(scores[latest])[-1]
    breaks = headers[latest]["score_breaks"]
    best = best_between_breaks(scores, name, breaks).get(len(breaks))
    if best is None:
        raise ValueError(f"{run} has no best checkpoint: its scores by {name} are all NaN.")
    return Best(best, name)
