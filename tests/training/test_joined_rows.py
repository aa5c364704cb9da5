"""Losses that join rows, by `forward_fn` and `batch_loss_fn`, against `jax.grad` of the whole."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from flax import nnx

import t5x_metrics as tm
from t5x_metrics.testing import check_microbatching
from tests import processes, toy

_RNG = np.random.default_rng(0)
BATCH = {name: _RNG.normal(size=(32, 4)).astype(np.float32) for name in "ab"}
BATCH["m"] = (_RNG.random(32) < 0.7).astype(np.float32)
PARAMS = {name: _RNG.normal(size=(4, 4)).astype(np.float32) for name in "vw"}
PARAMS["t"] = np.float32(0.5)
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


def rows(start, stop):
    return {name: array[start:stop] for name, array in BATCH.items()}


class Towers:
    """InfoNCE with a learned temperature."""

    def get_initial_variables(self, rng, *args):
        return {"params": jax.tree.map(jnp.asarray, PARAMS)}

    def forward_fn(self, params, batch, dropout_rng):
        return jnp.tanh(batch["a"] @ params["v"]), jnp.tanh(batch["b"] @ params["w"])

    def batch_loss_fn(self, params, outputs, batch):
        logits = jnp.exp(params["t"]) * outputs[0] @ outputs[1].T
        labels = jnp.arange(len(logits))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), {"hit": tm.Average.from_model_output(logits.argmax(1) == labels)}


def info_nce(batch):
    a, b = (np.tanh(batch[x].astype(float) @ PARAMS[w]) for x, w in ("av", "bw"))
    logits = np.exp(0.5) * a @ b.T
    return (scipy.special.logsumexp(logits, axis=1) - logits.diagonal()).mean()


class Switch(Towers):
    """A summed loss over a count, and the Switch Transformer's balance loss."""

    def forward_fn(self, params, batch, dropout_rng):
        shares = jax.nn.softmax(batch["a"] @ params["v"])
        chosen = shares.argmax(axis=1)
        predictions = (jax.nn.one_hot(chosen, 4) * shares * (batch["a"] @ params["w"])).sum(axis=1)
        errors = batch["m"] * (predictions - batch["b"][:, 0]) ** 2
        # Only a metric reads the last, whose slope is infinite in a masked row.
        return {"errors": errors, "shares": shares, "chosen": chosen, "root": jnp.sqrt(errors)}

    def batch_loss_fn(self, params, outputs, batch):
        routed = jax.nn.one_hot(outputs["chosen"], 4).mean(axis=0)
        balance = 4 * routed @ outputs["shares"].mean(axis=0)
        return outputs["errors"].sum(), {
            "aux": tm.AuxLosses.from_model_output({"balance": balance}),
            "root": tm.Average.from_model_output(outputs["root"]),
        }

    def loss_normalizer(self, batch):
        return batch["m"].sum()


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.value_and_grad, argnums=1)
def whole(cls, params, batch):
    model = cls()
    loss, metrics = model.batch_loss_fn(params, model.forward_fn(params, batch, None), batch)
    return loss / batch["m"].sum() + metrics["aux"].compute()[0] if cls is Switch else loss


def declared(model):
    """Spares a test the probes."""
    model.loss_reduction = "mean"
    return model


def gradients_of(trainer):
    return jax.tree.map(np.subtract, PARAMS, jax.device_get(trainer.train_state.params))


def assert_close(ours, theirs):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-5), ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "microbatches", "devices"),
    [
        (Towers, 1, 1),
        (Towers, 8, 4),
        (Switch, 4, 1),
        *(thorough(Towers, *x) for x in [(4, 1), (8, 1), (1, 4), (4, 4)]),
        *(thorough(Switch, *x) for x in [(1, 1), (8, 1), (1, 4), (4, 4), (8, 4)]),
    ],
)
def test_the_loss_and_gradient_are_the_whole_batchs(cls, microbatches, devices):
    mesh = toy.mesh(devices, shard_params_over_data=True)
    trainer = toy.sgd(cls(), 1.0, num_microbatches=microbatches, partitioner=mesh)
    logged = toy.run(trainer, BATCH)
    loss, gradients = whole(cls, PARAMS, BATCH)
    assert_close((logged["loss"] + logged.get("aux", 0), gradients_of(trainer)), (loss, gradients))
    if cls is Towers:
        assert logged["loss"] == pytest.approx(info_nce(BATCH), abs=1e-5)
        assert abs(gradients["t"]) > 0.1


@pytest.mark.slow
def test_a_short_last_batch_and_frozen_parameters():
    model, batch = declared(Towers()), rows(0, 11)
    trainer = toy.sgd(model, 1.0, num_microbatches=4, partitioner=toy.mesh(2), trainable="w|t")
    tm.train(trainer, [batch], epochs=1, writers=[])
    assert_close(gradients_of(trainer), whole(Towers, PARAMS, batch)[1] | {"v": 0})


TWO_PROCESSES = """
import sys, jax, pytest
address, count, index = (flag.partition("=")[2] for flag in sys.argv[1:])
index = int(index)
jax.distributed.initialize(address, int(count), index, coordinator_bind_address=address)
import t5x_metrics as tm
from tests import toy
from tests.training.test_joined_rows import BATCH, PARAMS, Towers, rows
from tests.training.test_joined_rows import assert_close, gradients_of, info_nce, whole

trainer = toy.sgd(Towers(), 1.0, num_microbatches=4, partitioner=tm.Partitioner())
own = rows(16 * index, 16 * index + 16)
trainer.initialize(own)
uneven = trainer.evaluate([rows(4, 7) if index else rows(0, 4)])
assert uneven["loss"].value == pytest.approx(info_nce(rows(0, 7)), abs=1e-5)
trainer.step(own)
assert_close(gradients_of(trainer), whole(Towers, PARAMS, BATCH)[1])
print("The rows of both were joined.")
"""


@pytest.mark.thorough
def test_the_batch_is_that_of_all_processes():
    for output in processes.run_cluster([sys.executable, "-c", TWO_PROCESSES]):
        assert "The rows of both were joined." in output


class Deep(Towers):
    loss_reduction = "mean"

    def forward_fn(self, params, batch, dropout_rng):
        def layer(x, _):
            return jnp.tanh(x @ params["v"]), None

        tokens = batch["a"][:, None] * jnp.linspace(0, 1, 256)[:, None]
        return [jax.lax.scan(layer, tokens, length=16)[0].mean(axis=1), batch["b"]]


@pytest.mark.slow
def test_memory_holds_the_activations_of_one_microbatch():
    def temporary_bytes(batch, microbatches):
        trainer = toy.sgd(Deep(), num_microbatches=microbatches)
        trainer.step(batch)
        (program,) = trainer.compiled.programs.values()
        return program.memory_analysis().temp_size_in_bytes

    one_microbatch = temporary_bytes(rows(0, 4), 1)
    assert one_microbatch > 4 * 256 * 4 * 16 * 4
    assert temporary_bytes(BATCH, 8) < 1.15 * one_microbatch


class Noisy:
    """Its outputs are linear in `w`, so the gradient shows which draws the second pass had."""

    loss_reduction = "mean"

    def get_initial_variables(self, rng, *args):
        return {
            "params": {"w": jnp.ones(4)},
            "stats": {"calls": jnp.ones(()), "last": jnp.zeros(4)},
        }

    def forward_fn(self, params, batch, dropout_rng, state):
        kept = jax.random.bernoulli(dropout_rng, 0.5, batch["a"].shape)
        calls = state["stats"]["calls"]
        return calls * kept * params["w"], {"stats": state["stats"] | {"calls": calls + 1}}

    def batch_loss_fn(self, params, outputs, batch, state):
        means = outputs.mean(axis=0)
        return (means**2).sum() / 2, ({}, {"stats": state["stats"] | {"last": means}})


@pytest.mark.slow
def test_both_passes_have_the_same_draws_and_state_and_a_resume_equals_an_unbroken_run(tmp_path):
    def train(steps, folder):
        trainer = toy.sgd(Noisy(), 0.125, num_microbatches=4)
        result = tm.train(trainer, [BATCH] * 2, steps, model_dir=tmp_path / folder, writers=[])
        return jax.device_get(result.train_state)

    state = train(1, "broken")
    stats = state.flax_mutables["stats"]
    assert stats["calls"] == 5 and len(set(stats["last"])) > 1
    assert_close(8 * (1 - state.params["w"]), stats["last"] ** 2)
    jax.tree.map(np.testing.assert_array_equal, train(2, "broken"), train(2, "unbroken"))


class Joining(Towers):
    def __init__(self, join):
        self._join = join

    def forward_fn(self, params, batch, dropout_rng):
        z = batch["a"] @ params["v"]
        if dropout_rng is not None:
            z *= jax.random.bernoulli(dropout_rng, 0.9, z.shape)
        return [self._join(z)]

    def batch_loss_fn(self, params, outputs, batch):
        return outputs[0].std(), {}


def only_in_the_gradient(z):
    return z + (z.mean(axis=0) - jax.lax.stop_gradient(z.mean(axis=0)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "join",
    [
        lambda z: jnp.roll(z, 1, axis=0),
        thorough(lambda z: z - 0.01 * z.mean(axis=0)),
        thorough(lambda z: z / len(z)),
        thorough(lambda z: z + jnp.arange(len(z))[:, None]),
        thorough(only_in_the_gradient),
    ],
)
def test_a_forward_fn_that_joins_rows_is_refused_microbatches(join):
    with pytest.raises(ValueError, match=r"`outputs/0` from `forward_fn` depends.* the other rows"):
        toy.sgd(Joining(join), num_microbatches=4).initialize(BATCH)


@pytest.mark.thorough
def test_check_microbatching():
    check_microbatching(Switch(), BATCH, [4])

    class Centred(Towers):
        def forward_fn(self, params, batch, dropout_rng):
            return [z - z.mean(axis=0) for z in super().forward_fn(params, batch, None)]

    with pytest.raises(AssertionError, match=r"(?s)the other rows.*with 4 microbatches the loss"):
        check_microbatching(Centred(), BATCH, [4])


@pytest.mark.parametrize(
    ("join", "message"),
    [
        (jnp.mean, r"a row for each of its 32 examples, but `outputs/0` has the shape \(\)"),
        (lambda z: z @ z.T, r"shape \(32,\) in the whole batch, but \(8,\) in a microbatch"),
    ],
)
def test_outputs_that_are_not_by_row_are_refused(join, message):
    with pytest.raises(ValueError, match=message):
        toy.sgd(Joining(join), num_microbatches=4).initialize(BATCH)


def test_which_loss_a_model_has():
    class Both(Towers):
        forward_fn, batch_loss_fn, loss_fn = Towers.forward_fn, Towers.batch_loss_fn, print

    class Half:
        get_initial_variables, forward_fn = Towers.get_initial_variables, Towers.forward_fn

    class Evaluated(toy.Scale):
        eval_fn = print

    class Staged(Towers, Evaluated):
        pass

    class Plain(toy.Scale, Towers):
        pass

    with pytest.raises(TypeError, match="has `loss_fn`, and also"):
        toy.sgd(Both())
    with pytest.raises(TypeError, match="no `batch_loss_fn` method"):
        toy.sgd(Half())
    with pytest.raises(TypeError, match="either `loss_fn`, or both"):
        tm.NnxModel(nnx.Dropout, print, forward_fn=print)
    with pytest.raises(ValueError, match=r"`gradient_noise` needs microbatches .* independent"):
        toy.sgd(Towers(), num_microbatches=2, gradient_noise=True)
    staged, plain = toy.sgd(Staged()).abilities, toy.sgd(Plain()).abilities
    assert staged.batch_loss_fn and not (staged.loss_fn or staged.eval_fn or staged.loss_reduction)
    assert plain.loss_fn and not plain.batch_loss_fn


@pytest.mark.slow
def test_evaluation_takes_each_batch_whole_and_says_its_size():
    sizes = []

    class Watched(Towers):
        def forward_fn(self, params, batch, dropout_rng):
            jax.debug.callback(lambda: sizes.append(len(batch["a"])))
            return super().forward_fn(params, batch, dropout_rng)

    trainer = toy.sgd(Watched(), num_microbatches=4)
    trainer.initialize(rows(0, 16))
    values = toy.plain(trainer.evaluate([rows(0, 16), rows(16, 23)]))
    mean = (16 * info_nce(rows(0, 16)) + 7 * info_nce(rows(16, 23))) / 23
    assert (values["loss"], values["batch_size"]) == pytest.approx((mean, (16**2 + 7**2) / 23))
    assert max(sizes) == 4


class OwnMask(toy.Scale):
    """A mean over a mask that `forward_fn` makes."""

    def forward_fn(self, params, batch, dropout_rng):
        return params["w"] * batch["a"], batch["b"] > 0

    def batch_loss_fn(self, params, outputs, batch):
        return outputs[0].mean(where=outputs[1]), {}


@pytest.mark.slow
def test_a_term_that_combines_is_evaluated_exactly_at_any_batch_size():
    trainer = toy.sgd(OwnMask(), num_microbatches=2)
    trainer.initialize(rows(0, 8))
    loss = trainer.evaluate([rows(0, 8), rows(8, 32)])["loss"].value
    assert loss == pytest.approx(BATCH["a"][BATCH["b"] > 0].mean(), abs=1e-6)


class Encoder(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.scale = nnx.Dropout(0.0, rngs=rngs), nnx.Param(jnp.ones(()))


def encode(module, batch):
    return module.dropout(module.norm(module.linear(batch["a"])))


def contrast(module, outputs, batch):
    logits = module.scale[...] * outputs @ batch["b"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()


@pytest.mark.slow
def test_an_nnx_module_with_batch_norm_trains_as_in_a_plain_loop():
    model, module = (
        tm.NnxModel(Encoder, forward_fn=encode, batch_loss_fn=contrast),
        Encoder(nnx.Rngs(0)),
    )
    trainer = toy.sgd(model, 1.0, num_microbatches=2)
    trainer.initialize(BATCH, model.variables(module))
    trainer.step(BATCH)

    @nnx.jit
    def step(module):
        def loss(module):
            halves = [encode(module, {"a": BATCH["a"][start::2]}) for start in (0, 1)]
            return contrast(module, jnp.stack(halves, axis=1).reshape(32, 4), BATCH)

        nnx.Optimizer(module, optax.sgd(1.0), wrt=nnx.Param).update(module, nnx.grad(loss)(module))

    step(module)
    assert_close(model.variables(model.module(trainer.train_state)), model.variables(module))
