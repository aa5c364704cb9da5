"""Small models and data whose right answers can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import t5x_metrics as tm


class Scale:
    """The loss is `w * x`, summed over real tokens. `extra(w, batch, rng)` gives more metrics."""

    loss_reduction = "sum"

    def __init__(self, extra=lambda w, batch, rng: {}, normalizer=None):
        self._extra = extra
        if normalizer is not None:
            self.loss_normalizer = normalizer

    def get_initial_variables(self, rng, input_shapes, input_types):
        return {"params": {"w": jnp.ones(())}}

    def loss_fn(self, params, batch, dropout_rng):
        losses = params["w"] * batch["x"] * batch.get("mask", 1.0)
        return losses.sum(), self._extra(params["w"], batch, dropout_rng)


def real_tokens(batch):
    return batch["mask"].sum()


def mean_and_count(w, batch, rng):
    ones = jnp.ones_like(batch["x"])
    return {
        "mean": tm.Average.from_model_output(batch["x"]),
        "count": tm.Sum.from_model_output(ones),
    }


def batch_of(*values):
    return {"x": np.array(values, np.float32)}


def mesh(data=1, model=1, **options):
    return tm.Partitioner(model, devices=jax.devices()[: data * model], **options)


def sgd(model, learning_rate=0.0, **options):
    options.setdefault("partitioner", mesh())
    return tm.Trainer(model, optimizer=optax.sgd, learning_rate=learning_rate, **options)


def plain(summary):
    return {tag: value.value for tag, value in summary.items()}


def run(trainer, *batches):
    for batch in batches:
        trainer.step(batch)
    return plain(trainer.summarize().result())


class Regression:
    """A two-layer network with dropout, logical axes and a running statistic."""

    loss_reduction = "sum"

    def __init__(self, dropout=0.0, width=8):
        self._dropout, self._width = dropout, width

    def get_initial_variables(self, rng, input_shapes, input_types):
        first, second = jax.random.split(rng)
        params = {
            "hidden": jax.random.normal(first, (input_shapes["x"][1], self._width)),
            "out": jax.random.normal(second, (self._width,)),
        }
        axes = {"hidden": ("embed", "mlp"), "out": ("mlp",)}
        return {"params": params, "params_axes": axes, "stats": {"largest": jnp.zeros(())}}

    def loss_fn(self, params, batch, dropout_rng, state):
        hidden = jnp.tanh(batch["x"] @ params["hidden"])
        if dropout_rng is not None and self._dropout:
            hidden *= jax.random.bernoulli(dropout_rng, 1 - self._dropout, hidden.shape)
        errors = (hidden @ params["out"] - batch["x"].sum(axis=1)) ** 2
        metrics = {"std": tm.Std.from_model_output(errors), **mean_and_count(None, batch, None)}
        largest = jnp.maximum(state["stats"]["largest"], errors.max())
        return errors.sum(), (metrics, {"stats": {"largest": largest}})

    def loss_normalizer(self, batch):
        return len(batch["x"])


class RandomBatches:
    """Endless shuffled data with a position. `rows` picks one process's part of each batch."""

    def __init__(self, rows=slice(None)):
        self._rng, self._rows, self.read = np.random.default_rng(0), rows, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.read += 1
        return {"x": self._rng.normal(size=(8, 4))[self._rows]}

    def get_state(self):
        return self._rng.bit_generator.state

    def set_state(self, state):
        self._rng.bit_generator.state = state


def first_device():
    return jax.devices()[:1]
