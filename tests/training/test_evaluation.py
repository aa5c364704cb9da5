import clu.metrics
import flax.struct
import jax
import numpy as np
import pytest
import sklearn.metrics

import t5x_metrics as tm
from tests import logs, toy
from tests.toy import Scale, batch_of


def evaluate(model, data, batch_size, shape=(1, 1)):
    trainer = toy.sgd(model, partitioner=toy.mesh(*shape))
    trainer.initialize({key: array[:4] for key, array in data.items()})
    starts = range(0, len(data["x"]), batch_size)
    batches = ({key: array[i : i + batch_size] for key, array in data.items()} for i in starts)
    return toy.plain(trainer.evaluate(batches))


@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (2, 2)])
@pytest.mark.parametrize("batch_size", [1, 4, 8])
def test_every_example_counts_once(batch_size, shape):
    values = evaluate(Scale(toy.mean_and_count), batch_of(1, 1, 1, 1, 11), batch_size, shape)
    assert values == {"loss": 12, "mean": 3, "count": 5}


@pytest.mark.parametrize("batch_size", [2, 5])
@pytest.mark.parametrize(
    ("normalizer", "weights_key", "expected"),
    [
        (toy.real_tokens, "unused", 18 / 6),
        (lambda batch: 64.0, "decoder_loss_weights", 18 / 5 * 4 / 64),
        (lambda batch: 64.0, "unused", 18 / 5 * 4 / 64),
        (None, "unused", 18 / 5 * 4),
        (lambda batch: batch["x"].size, "unused", 18 / 10),
    ],
)
def test_the_loss_is_on_the_scale_of_training(batch_size, normalizer, weights_key, expected):
    def terms(w, batch, rng):
        return {
            "term": tm.LossTerm.from_model_output(batch["x"], mask=batch["mask"]),
            "aux": tm.AuxLosses.from_model_output(batch["x"][:, 0].mean()),
        }

    mask = np.array([[1, 1], [1, 0], [1, 0], [1, 0], [1, 0]], np.float32)
    x = np.array([[1, 3], [1, 9], [1, 9], [1, 9], [11, 9]], np.float32)
    values = evaluate(
        Scale(terms, normalizer), {"x": x, "mask": mask, weights_key: mask}, batch_size
    )
    assert [values["loss"], values["term"], values["aux"]] == pytest.approx([expected, expected, 3])


def test_eval_fn_is_preferred_and_state_is_left_alone():
    class Model(toy.Regression):
        def eval_fn(self, params, batch, state):
            return batch["x"].sum() + state["stats"]["largest"], {}

    assert evaluate(Model(), {"x": np.ones((5, 4))}, 2) == {"loss": 4}


def test_no_examples_is_an_error():
    trainer = toy.sgd(Scale())
    trainer.initialize(batch_of(1))
    with pytest.raises(ValueError, match="no examples"):
        trainer.evaluate([batch_of()])


@pytest.mark.parametrize("shape", [(1, 1), (4, 1)])
def test_a_batch_is_one_step_however_the_mesh_splits_it(shape):
    model = Scale(lambda w, batch, rng: {"rows": tm.AveragePerStep(total=len(batch["x"]))})
    assert evaluate(model, batch_of(*range(7)), 7, shape)["rows"] == 7


Collected = clu.metrics.CollectingMetric.from_outputs(["x", "labels", "mask"])


@flax.struct.dataclass
class ExactRanking(Collected):
    def compute(self):
        values = super().compute()
        real = values["mask"] > 0
        auroc = sklearn.metrics.roc_auc_score(values["labels"][real], values["x"][real])
        return {"auroc": auroc, "rows": real.sum()}


def collecting(cls):
    return lambda w, batch, rng: {"exact": cls.from_model_output(**batch)} if rng is None else {}


def scored(rows):
    rng = np.random.default_rng(0)
    mask = np.arange(rows) < 11  # Any more rows are padding.
    return {"x": rng.random(16, np.float32)[:rows], "labels": np.arange(rows) % 2, "mask": mask}


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "shape"), [(11, (1, 1)), (11, (2, 2)), (16, (4, 1))])
def test_a_collecting_metric_sees_each_row_once(rows, shape):
    values = evaluate(Scale(collecting(ExactRanking)), scored(rows), 8, shape)
    expected = sklearn.metrics.roc_auc_score(scored(11)["labels"], scored(11)["x"])
    assert (values["exact/auroc"], values["exact/rows"]) == (expected, 11)


@pytest.mark.slow
def test_a_collecting_metric_can_choose_the_best_checkpoint(tmp_path):
    tm.train(
        toy.sgd(Scale(collecting(ExactRanking))),
        [scored(8)],
        1,
        model_dir=tmp_path,
        eval_batches={"dev": [scored(8)]},
        keep_best=("dev", "exact/auroc"),
        keep_best_mode="max",
    )
    assert logs.rows(tmp_path, "training_eval/dev")[-1]["exact/rows"] == 8


def test_a_collecting_metric_needs_evaluation_and_something_to_compute():
    with pytest.raises(ValueError, match=r"'exact' collects values.*Subclass"):
        evaluate(Scale(collecting(Collected)), scored(4), 4)
    always = Scale(lambda w, batch, rng: {"exact": ExactRanking.from_model_output(**batch)})
    with pytest.raises(ValueError, match=r"'exact' is a CollectingMetric.*only in evaluation"):
        toy.sgd(always).step(scored(4))


@pytest.mark.slow
def test_eval_fn_gets_a_key_for_each_piece_that_the_seed_fixes():
    @flax.struct.dataclass
    class Draws(clu.metrics.CollectingMetric.from_outputs(["draws"])):
        def compute(self):
            return super().compute()["draws"]

    class Model(Scale):
        def eval_fn(self, params, batch, rng):
            draws = jax.random.uniform(rng, batch["x"].shape)
            return draws.sum(), {"draw": Draws.from_model_output(draws=draws)}

    def draws(seed, steps=0):
        trainer = toy.sgd(Model(), seed=seed, partitioner=toy.mesh(4))
        trainer.initialize(batch_of(1, 1, 1, 1))
        for _ in range(steps):
            trainer.step(batch_of(1, 1, 1, 1))
        values = toy.plain(trainer.evaluate([batch_of(1, 1), batch_of(1)]))
        return [values[f"draw/{row}"] for row in range(3)]

    first = draws(seed=1)
    assert first == draws(seed=1, steps=1)
    assert len({*first, *draws(seed=2)}) == 6


@pytest.mark.slow
def test_scalars_of_a_batch_reach_each_of_its_pieces_and_a_moving_average_is_plain():
    def scaled(w, batch, rng):
        return {
            "mean": tm.MovingAverage.with_decay(0.5).from_model_output(batch["x"] * batch["by"])
        }

    model = Scale(scaled, normalizer=lambda batch: len(batch["x"]))
    batches = [batch_of(1, 1, 1, 1) | {"by": 2.0}, batch_of(1, 1, 1, 1, 1, 7) | {"by": 3.0}]
    trainer = toy.sgd(model, partitioner=toy.mesh(4))
    trainer.initialize(batches[0])
    assert toy.plain(trainer.evaluate(batches)) == pytest.approx({"loss": 1.6, "mean": 4.4})
