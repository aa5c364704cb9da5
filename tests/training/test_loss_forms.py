"""Losses that are sums, means or neither, however they are written."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

import t5x_metrics as tm
from tests import toy

X = np.array([[1, 2], [9, 4], [1, 7], [0, 3], [5, 5], [2, 8], [6, 1], [3, 3]], np.float32)
M = np.array([[1, 1], [1, 0], [1, 1], [0, 0], [1, 0], [1, 0], [0, 0], [0, 0]], np.float32)
BATCH = {"x": X, "m": M}


class Model(toy.Scale):
    """`reduce(w * x, m)`, so that the loss and the gradient at w = 1 are equal if it is linear."""

    def __init__(self, reduce, **options):
        super().__init__(**options)
        self._reduce = reduce

    def loss_fn(self, params, batch, rng):
        return self._reduce(params["w"] * batch["x"], batch["m"]), self._extra(params, batch, rng)


def train_once(model, microbatches, batch=BATCH):
    trainer = toy.sgd(model, 1.0, num_microbatches=microbatches)
    return toy.run(trainer, batch)["loss"], 1 - float(trainer.train_state.params["w"])


def evaluate(model, cuts, batch=BATCH):
    trainer = toy.sgd(model)
    trainer.initialize(batch)
    spans = itertools.pairwise(cuts)
    parts = [{name: array[start:stop] for name, array in batch.items()} for start, stop in spans]
    return toy.plain(trainer.evaluate(parts))


def with_custom_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return wrapped


def with_custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda *args: jax.vjp(f, *args), lambda backward, change: backward(change))
    return wrapped


def with_nn_remat(f):
    class Module(nn.Module):
        def __call__(self, x, m):
            return f(x, m)

    return lambda x, m: nn.remat(Module)().apply({}, x, m)


def in_scan(f):
    return lambda x, m: jax.lax.scan(lambda total, _: (total + f(x, m), None), 0.0, length=1)[0]


def in_cond(f):
    return lambda x, m: jax.lax.cond(m.sum() > 0, f, lambda x, m: 0.0, x, m)


def in_shard_map(f):
    def on_each_device(x, m):
        return jax.lax.pmean(f(x, m), "data")

    return jax.shard_map(on_each_device, in_specs=PartitionSpec("data"), out_specs=PartitionSpec())


def sum_by_scan(x):
    return jax.lax.scan(lambda total, row: (total + row.sum(), None), 0.0, x)[0]


def sum_by_while(m):
    def add(carried):
        return carried[0] + 1, carried[1] + m[carried[0]].sum()

    return jax.lax.while_loop(lambda carried: carried[0] < len(m), add, (0, 0.0))[1]


def masked_mean(x, m):
    return (x * m).sum() / m.sum()


def routed_to_experts(x, m):
    """Each row takes the next slot of an expert, and comes back unchanged."""
    slots = jax.nn.one_hot(jnp.cumsum(jnp.ones(len(x), int)) - 1, len(x))
    return ((x + slots @ (slots.T @ x)) / 2).sum()


CALLS = [jax.jit, jax.checkpoint, with_custom_jvp, with_custom_vjp, with_nn_remat]
CONTROL_FLOW = [in_scan, in_cond, in_shard_map]
MEANS = {
    "mean": lambda x, m: x.mean(),
    "by len": lambda x, m: x.sum() / (2 * len(x)),
    "by a reciprocal": lambda x, m: 0.5 / len(x) * x.sum(),
    "rows first": lambda x, m: (x.mean(axis=0) / 2).sum(),
    "each row divided": lambda x, m: (x / x.size).sum(),
    "a product": lambda x, m: np.full(len(x), 1 / len(x)) @ x.mean(axis=1),
    "a scan": lambda x, m: sum_by_scan(x) / x.size,
    "a map": lambda x, m: jax.lax.map(jnp.mean, x).mean(),
    "segments": lambda x, m: (
        jax.ops.segment_sum(x.ravel(), m.ravel().astype(int), 2).sum() / x.size
    ),
    "a mask of ones": lambda x, m: masked_mean(x, jnp.ones_like(x)),
    "in checkpoint": jax.checkpoint(lambda x, m: x.mean()),
    "in custom_vjp": with_custom_vjp(lambda x, m: x.mean()),
    "in scan": in_scan(lambda x, m: x.mean()),
    "in shard_map": lambda x, m: in_shard_map(lambda x, m: x.mean())(x, m),
}
SUMS = {
    "over a constant": lambda x, m: x.sum() / 8 * 8,
    "of means of rows": lambda x, m: 2 * x.mean(axis=1).sum(),
    "a mean times len": lambda x, m: x.mean() * x.size,
    "of each row's own count": lambda x, m: (
        2 * jax.lax.map(lambda r: masked_mean(*r), (x, m * 0 + 1)).sum()
    ),
    "a scan": lambda x, m: sum_by_scan(x),
    "a fori_loop": lambda x, m: jax.lax.fori_loop(0, len(x), lambda i, s: s + x[i].sum(), 0.0),
    "a running sum": lambda x, m: jnp.cumsum(x.ravel())[-1],
    "picked by arange": lambda x, m: x.ravel()[jnp.arange(x.size)].sum(),
    "behind a barrier": lambda x, m: jax.lax.optimization_barrier((x.sum(), x.mean()))[0],
    "with a term switched off": lambda x, m: x.sum() + 0.0 * x.mean(),
    "through experts": routed_to_experts,
}
MASKED_MEANS = {
    "plain": masked_mean,
    "guarded": lambda x, m: (x * m).sum() / jnp.maximum(m.sum(), 1),
    "with an epsilon": lambda x, m: (x * m).sum() / (m.sum() + 1e-9),
    "a reciprocal": lambda x, m: (x * m).sum() * (1 / m.sum()),
    "jnp.reciprocal": lambda x, m: (x * m).sum() * jnp.reciprocal(m.sum()),
    "a power": lambda x, m: (x * m).sum() * m.sum() ** -1.0,
    "where": lambda x, m: x.mean(where=m > 0),
    "average": lambda x, m: jnp.average(x, weights=m),
    "two means": lambda x, m: (x * m).mean() / m.mean(),
    "weights first": lambda x, m: x.ravel() @ (m / m.sum()).ravel(),
    "keepdims": lambda x, m: (x * m / m.sum(keepdims=True)).sum(),
    "counted by while": lambda x, m: (x * m).sum() / sum_by_while(m),
    "counted by scan": lambda x, m: (x * m).sum() / sum_by_scan(m),
    **{wrap.__name__: wrap(masked_mean) for wrap in CALLS},
}


def test_a_mean_of_a_hundred_rows_is_its_value():
    model = Model(lambda x, m: x.mean())
    batch = {"x": np.full(100, 2.5, np.float32), "m": np.ones(100, np.float32)}
    for microbatches in (1, 4):
        assert train_once(model, microbatches, batch) == pytest.approx((2.5, 2.5))
    assert evaluate(model, (0, 100), batch)["loss"] == 2.5


@pytest.mark.parametrize("name", MEANS)
@pytest.mark.slow
def test_a_mean_has_the_whole_batchs_loss_and_gradient(name, caplog):
    model, expected = Model(MEANS[name]), X.mean(dtype=np.float64)
    assert train_once(model, 4) == pytest.approx((expected, expected))
    assert evaluate(model, (0, 7, 8))["loss"] == pytest.approx(expected)
    assert not caplog.messages


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.slow
def test_a_sum_is_not_taken_for_a_mean(name, caplog):
    assert train_once(Model(SUMS[name]), 4) == pytest.approx((X.sum(), X.sum()))
    assert not caplog.messages


@pytest.mark.parametrize("name", MASKED_MEANS)
@pytest.mark.slow
def test_a_masked_mean_is_weighed_by_its_count_and_refuses_microbatches(name, caplog):
    model = Model(MASKED_MEANS[name])
    # The last batch has one row, and nothing real in it.
    assert evaluate(model, (0, 1, 7, 8))["loss"] == pytest.approx((X * M).sum() / M.sum())
    assert not caplog.messages
    with pytest.raises(ValueError, match="divides its loss by a number counted in the batch"):
        train_once(model, 2)


@pytest.mark.parametrize("normalizer", [None, lambda batch: 1.0])
@pytest.mark.parametrize("wrap", CONTROL_FLOW)
def test_a_count_inside_control_flow_is_found(wrap, normalizer, caplog):
    model = Model(lambda x, m: wrap(masked_mean)(x, m), normalizer=normalizer)
    with pytest.raises(ValueError, match="divides its loss by a number counted in the batch"):
        train_once(model, 2)
    evaluate(model, (0, 8))
    assert "divides by a count" in caplog.text


def test_a_divisor_that_the_batch_brings_along_is_no_count():
    batch = {"x": X, "m": np.full_like(X, 5)}
    model = Model(jax.checkpoint(lambda x, m: x.sum() / m[0, 0]))
    assert train_once(model, 2, batch) == pytest.approx((X.sum() / 5,) * 2)


def test_a_loss_for_batches_of_one_row_is_summed():
    assert train_once(Model(lambda x, m: x[0, 0]), 8) == (X[:, 0].sum(),) * 2


def test_each_loss_term_keeps_its_own_form():
    def terms(params, batch, rng):
        return {
            "mean": tm.LossTerm(total=batch["x"].mean()),
            "sum": tm.LossTerm.from_model_output(batch["x"]),
        }

    model = Model(lambda x, m: x.mean(), extra=terms)
    logged = toy.run(toy.sgd(model, num_microbatches=4), BATCH)
    assert [logged["mean"], logged["sum"]] == pytest.approx([X.mean(), X.sum()])
    values = evaluate(model, (0, 7, 8))
    assert [values["mean"], values["sum"]] == pytest.approx([X.mean(), X.sum() / 8])


@pytest.mark.parametrize(
    ("reduce", "normalizer", "doubt"),
    [
        (lambda x, m: x.sum() + x.mean(), None, "neither a sum nor a mean"),
        (lambda x, m: jnp.sqrt((x**2).mean()), None, "neither a sum nor a mean"),
        (lambda x, m: (x @ x.T * jnp.eye(len(x))).sum(1).mean(), None, "neither a sum nor a mean"),
        (lambda x, m: x.max(), None, "neither a sum nor a mean"),
        (lambda x, m: x.sum() * jnp.exp(-jnp.log(m.sum())), None, "neither a sum nor a mean"),
        (lambda x, m: x.mean(), lambda batch: len(batch["x"]), "divides it again"),
        (lambda x, m: sum(row.sum() for row in x), None, "taken for a sum"),
    ],
)
@pytest.mark.slow
def test_a_loss_that_depends_on_the_split_gets_one_warning_for_each_use(
    reduce, normalizer, doubt, caplog
):
    model = Model(reduce, normalizer=normalizer)
    train_once(model, 2)
    evaluate(model, (0, 5, 8))
    in_training, in_evaluation = caplog.messages
    assert doubt in in_training
    assert "microbatch count" in in_training
    assert doubt in in_evaluation


@pytest.mark.slow
def test_a_flax_classifier_with_a_mean_and_a_penalty_equals_the_full_batch(caplog):
    network = nn.Sequential([nn.Dense(4), nn.LayerNorm(), nn.gelu, nn.Dense(3)])

    class Classifier:
        def get_initial_variables(self, rng, *args):
            return network.init(rng, X)

        def loss_fn(self, params, batch, rng):
            logits = network.apply({"params": params}, batch["x"])
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
            return losses.mean() + 0.1 * optax.tree.norm(params, squared=True), {}

    model, batch = Classifier(), {"x": X, "y": np.arange(8) % 3}
    trainer = toy.sgd(model, 1.0, num_microbatches=2, partitioner=toy.mesh(2))
    trainer.initialize(batch)
    params = jax.device_get(trainer.train_state.params)
    loss, gradients = jax.jit(jax.value_and_grad(lambda p: model.loss_fn(p, batch, None)[0]))(
        params
    )
    parts = [{name: x[rows] for name, x in batch.items()} for rows in (slice(5), slice(5, 8))]
    assert trainer.evaluate(parts)["loss"].value == pytest.approx(float(loss), rel=1e-5)
    assert toy.run(trainer, batch)["loss"] == pytest.approx(float(loss), rel=1e-5)
    expected = jax.tree.map(np.subtract, params, gradients)
    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, trainer.train_state.params, expected)
    assert not caplog.messages
