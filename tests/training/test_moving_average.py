"""A model's moving averages run on over the trainer's logging windows."""

import clu.metrics
import numpy as np
import pytest

import t5x_metrics as tm
from tests import logs, toy

pytestmark = pytest.mark.slow
Halving = tm.MovingAverage.with_decay(0.5)
Both = clu.metrics.Collection.create(ema=Halving, mean=tm.Average)
ROWS = np.random.default_rng(0).normal(size=(7, 8, 4)).astype(np.float32)


def moving(w, batch, rng):
    x = batch["x"]
    grouped = tm.by_group(Halving, ["low", "high"]).from_model_output(x, groups=x > 0)
    return {"by": grouped, "all": Both.single_from_model_output(values=x)}


def test_it_decays_once_a_step_whatever_the_split_the_windows_and_the_resumes(tmp_path):
    for steps in (4, 7):
        trainer = toy.sgd(toy.Scale(moving), num_microbatches=2, partitioner=toy.mesh(4))
        tm.train(trainer, toy.RandomBatches(), steps, model_dir=tmp_path, stats_period=3)
    rows = logs.rows(tmp_path, "train")
    assert [row["step"] for row in rows][-2:] == [6, 7]
    for row in rows:
        seen = ROWS[: row["step"]]
        weights = np.broadcast_to(0.5 ** np.arange(len(seen))[::-1, None, None], seen.shape)
        assert row["all/ema"] == pytest.approx(np.average(seen, weights=weights), abs=1e-6)
        assert row["by/high"] == pytest.approx(np.average(seen, weights=weights * (seen > 0)))
    assert rows[-1]["all/mean"] == pytest.approx(ROWS[6].mean(), abs=1e-6)


def test_a_skipped_step_neither_counts_nor_decays(tmp_path):
    model = toy.Scale(lambda w, batch, rng: {"ema": Halving.from_model_output(batch["x"])})
    batches = [toy.batch_of(x) for x in (1, np.nan, 4)]
    options = {"stats_period": 1, "actions": {"TRAIN": [tm.NonFiniteGuard()]}}
    tm.train(toy.sgd(model), batches, 3, model_dir=tmp_path, **options)
    assert [row["ema"] for row in logs.rows(tmp_path)] == [1, 1, 3]
