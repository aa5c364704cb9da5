"""Trains an Equinox module to fit a wave. It needs `pip install equinox`.

Run it with:  python examples/equinox_model.py runs/wave
"""

import sys

import equinox as eqx
import jax
import numpy as np

import t5x_metrics as tm


def make_network(key):
    return eqx.nn.MLP("scalar", "scalar", width_size=32, depth=2, activation=jax.nn.tanh, key=key)


class Wave:
    """The module's arrays are the parameters. The rest, such as its activation, is kept here."""

    def __init__(self):
        shapes = eqx.filter_eval_shape(make_network, jax.random.key(0))
        _, self.static = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def module(self, params):
        return eqx.combine(params, self.static)

    def get_initial_variables(self, rng, input_shapes, input_types):
        return {"params": eqx.filter(make_network(rng), eqx.is_array)}

    def loss_fn(self, params, batch, dropout_rng):
        errors = jax.vmap(self.module(params))(batch["x"]) - batch["y"]
        return (errors**2).mean(), {"worst": tm.Max.from_model_output(abs(errors))}


def batches(seed):
    rng = np.random.default_rng(seed)
    while True:
        x = rng.uniform(-3, 3, 64).astype(np.float32)
        yield {"x": x, "y": np.sin(x)}


def main(model_dir):
    model = Wave()
    trainer = tm.Trainer(model, learning_rate=0.01, ema_decay=0.95)
    validation = {"validation": [next(batches(1))]}
    result = tm.train(trainer, batches(0), 300, model_dir=model_dir, eval_batches=validation)

    network = model.module(result.train_state.averaged().params)
    print(f"sin(1) is about {network(np.float32(1)):.2f}.")
    return result


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/wave")
