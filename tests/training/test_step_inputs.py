"""What a loss can read besides rows: the step number, and a batch's scalars."""

import sys

import numpy as np
import pytest

import t5x_metrics as tm
from tests import processes, toy

X = np.arange(8.0)


class Annealed(toy.Scale):
    def __init__(self, reduce=np.sum):
        self._reduce = reduce

    def loss_fn(self, params, batch, dropout_rng, step):
        losses = params["w"] * batch["x"] * batch["strength"] * (step + 1)
        return self._reduce(losses), {"step": tm.Max.from_model_output(step)}


@pytest.mark.slow
@pytest.mark.parametrize(("microbatches", "reduce"), [(1, np.sum), (2, np.sum), (2, np.mean)])
def test_the_step_and_a_scalar_reach_every_microbatch_and_device(microbatches, reduce):
    trainer = toy.sgd(Annealed(reduce), 1.0, num_microbatches=microbatches, partitioner=toy.mesh(2))
    summary = toy.run(trainer, {"x": X, "strength": 0.5}, {"x": X, "strength": 2.0})
    assert trainer.train_state.params["w"] == 1 - reduce(X) * (0.5 * 1 + 2.0 * 2)
    assert (summary["step"], summary["timing/seqs"]) == (1, 16)
    assert len(trainer.compiled.programs) == 1
    assert trainer.evaluate([{"x": X, "strength": 1.0}])["step"].value == 2


@pytest.mark.slow
def test_a_scalar_as_the_divisor_leaves_evaluation_independent_of_the_mesh():
    model = toy.Scale(normalizer=lambda batch: batch["count"])
    trainer = toy.sgd(model, partitioner=toy.mesh(2))
    assert toy.run(trainer, {"x": X, "count": 4})["loss"] == X.sum() / 4
    assert trainer.evaluate([{"x": X[:3], "count": 3}])["loss"].value == X[:3].mean()


def test_the_step_comes_after_mutable_collections():
    class Ordered(toy.Regression):
        def loss_fn(self, params, batch, dropout_rng, step, state):
            return super().loss_fn(params, batch, dropout_rng, state)

    with pytest.raises(TypeError, match="before any such as `step`"):
        toy.sgd(Ordered()).step({"x": np.ones((8, 4))})


def test_a_batch_needs_more_than_scalars():
    with pytest.raises(ValueError, match="share their first axis"):
        toy.sgd(toy.Scale()).step({"x": 1.0})


TWO_PROCESSES = """
import sys, jax, numpy as np
address, count, index = (flag.partition("=")[2] for flag in sys.argv[1:])
index = int(index)
jax.distributed.initialize(address, int(count), index, coordinator_bind_address=address)
import t5x_metrics as tm
from tests.training.test_step_inputs import X, Annealed, toy

def step(strength):
    trainer = toy.sgd(Annealed(), 1.0, num_microbatches=2, partitioner=tm.Partitioner())
    trainer.step({"x": X[index::2], "strength": strength})
    return trainer.train_state.params["w"].addressable_data(0)

print("w is", step(0.5))
try:
    step(float(index))
except ValueError as error:
    print(error)
"""


@pytest.mark.slow
def test_processes_share_a_scalar_and_must_agree_on_it():
    for output in processes.run_cluster([sys.executable, "-c", TWO_PROCESSES]):
        assert f"w is {1 - 0.5 * X.sum()}" in output
        assert "'strength' differs between processes: ['0.0', '1.0']" in output


class Numbered:
    """Each row says in `x` which id it should get, less that of its batch's first row."""

    loss_reduction = "sum"
    get_initial_variables = toy.Scale.get_initial_variables

    def loss_fn(self, params, batch, rng, example_ids):
        first = example_ids - batch["x"].astype(np.uint32)
        halves = {"high": first >> 16, "low": first & 0xFFFF}
        ends = {"min": tm.Min, "max": tm.Max}
        return params["w"], {
            f"{half}_{end}": cls.from_model_output(values)
            for half, values in halves.items()
            for end, cls in ends.items()
        }


def first_id(values):
    assert (values["high_min"], values["low_min"]) == (values["high_max"], values["low_max"])
    return int(values["high_min"]) << 16 | int(values["low_min"])


@pytest.mark.slow
def test_example_ids_stay_with_their_rows_at_any_split():
    trainer = toy.sgd(Numbered(), num_microbatches=2, partitioner=toy.mesh(2))
    batch = toy.batch_of(*range(8))
    firsts = [first_id(toy.run(trainer, batch)) for _ in range(3)]
    assert firsts == [step * 0x9E3779B9 % 2**32 for step in range(3)]
    # The mesh divides neither, so some rows run alone.
    parts = [toy.batch_of(0, 1, 2), toy.batch_of(3, 4, 5)]
    assert first_id(toy.plain(trainer.evaluate(parts))) == 0
