import numpy as np
import pytest

import t5x_metrics as tm
from tests import toy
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
    assert values == {"loss": 3, "mean": 3, "count": 5}


@pytest.mark.parametrize("batch_size", [2, 5])
@pytest.mark.parametrize(
    ("normalizer", "weights_key", "expected"),
    [
        (toy.real_tokens, "unused", 18 / 6),
        (lambda batch: 64.0, "decoder_loss_weights", 18 / 6),
        (lambda batch: 64.0, "unused", 18 / 5),
        (None, "unused", 18 / 5),
        (lambda batch: batch["x"].size, "unused", 18 / 10),
    ],
)
def test_the_loss_is_per_real_token_or_example(batch_size, normalizer, weights_key, expected):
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
