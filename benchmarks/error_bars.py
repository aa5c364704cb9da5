"""What standard errors add to a small model's step, and what `by_group` costs by its groups."""

import time

import flax.linen as nn
import jax
import numpy as np

import t5x_metrics as tm
from benchmarks.timing import ON_GPU, show
from t5x_metrics import models
from t5x_metrics._src.metrics.with_error import StandardError

ROWS, LENGTH, VALUES = 16, 64, 2**18
CLOCK = time.perf_counter if ON_GPU else time.process_time  # Other programs do not slow the latter.
RNG = np.random.default_rng(0)


def seconds(function, *args, calls):
    """Of one call, for each of seven rounds."""
    args = jax.device_put(args)
    jax.block_until_ready(function(*args))
    rounds = []
    for _ in range(7):
        start = CLOCK()
        jax.block_until_ready([function(*args) for _ in range(calls)])
        rounds.append((CLOCK() - start) / calls)
    return np.array(rounds)


def error_bars():
    """Times the errors alone, since their part of a step is below the noise in its time."""
    tokens = RNG.integers(2, 1000, (ROWS, LENGTH), np.int32)
    segments = np.tile(np.arange(LENGTH, dtype=np.int32) // 16 + 1, (ROWS, 1))
    batch = {f"{name}_tokens": tokens for name in ("encoder_input", "decoder_input")}
    batch |= {"decoder_target_tokens": tokens, "decoder_loss_weights": np.ones_like(tokens)}
    batch |= {"encoder_segment_ids": segments, "decoder_segment_ids": segments}
    config = models.T5Config(1000, 128, 4, 32, 256, num_encoder_layers=2, num_decoder_layers=2)
    model = models.T5Model(config)
    shapes, types = ({k: getattr(x, n) for k, x in batch.items()} for n in ("shape", "dtype"))
    variables = jax.eval_shape(
        lambda: model.get_initial_variables(jax.random.key(0), shapes, types)
    )
    params = jax.tree.map(
        lambda x: RNG.normal(0, 0.05, x.shape).astype(x.dtype), nn.unbox(variables["params"])
    )
    gradient = jax.jit(jax.grad(lambda params, batch: model.loss_fn(params, batch, None)[0]))
    step = seconds(gradient, params, batch, calls=2)

    def errors(losses, weights, segments):
        both = (losses, weights), (losses < 1, weights != 0)
        return [StandardError.of_tokens(*arguments, segments) for arguments in both]

    inputs = *RNG.uniform(0, 2, (2, ROWS, LENGTH)).astype(np.float32), segments
    acc = tm.Accumulator.create(jax.eval_shape(errors, *inputs))
    added = seconds(jax.jit(lambda acc, *x: acc.add(errors(*x))), acc, *inputs, calls=200)
    size = sum(x.size for x in jax.tree.leaves(params))
    show(f"the gradient of a T5 of {size / 1e6:.1f}M parameters", 1e3 * step, " ms")
    show("  both standard errors add", 100 * added / step, "%")


def groups():
    values = RNG.normal(size=VALUES).astype(np.float32)
    for count in (8, 10, 1000):
        cls = tm.by_group(tm.Average, list(map(str, range(count))))
        measure = jax.jit(lambda x, ids, cls=cls: cls.from_model_output(x, groups=ids))
        taken = seconds(measure, values, RNG.integers(count, size=VALUES), calls=10)
        show(f"{VALUES:,} values in {count} groups", 1e3 * taken, " ms")


if __name__ == "__main__":
    error_bars()
    groups()
