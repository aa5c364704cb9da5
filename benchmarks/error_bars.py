"""How often error bars hold the truth, what they add to a step, and what `by_group` costs.

`python -m benchmarks.error_bars coverage` runs one part alone, and `coverage F1 IoU` only those.
"""

import sys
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
EXAMPLES, TRIALS, AT_ONCE = 500, 2000, 50
PARTS = ("value", "stderr")
SHARES = [0.4, 0.3, 0.15, 0.1, 0.05]


class Variation(tm.Metric):
    """The coefficient of variation, as a user would write it."""

    count: jax.Array
    total: jax.Array
    squares: jax.Array

    @classmethod
    def from_model_output(cls, values, mask=None, weights=None, **_):
        values, weights = tm.weigh(values, mask, weights)
        return cls(weights.sum(), (weights * values).sum(), (weights * values**2).sum())

    def compute(self):
        return {"variation": (self.squares * self.count / self.total**2 - 1) ** 0.5}


def classes(rng, *shape):
    labels, guesses = rng.choice(len(SHARES), (2, *shape), p=SHARES).astype(np.int32)
    return {"labels": labels, "predictions": np.where(rng.random(shape) < 0.7, labels, guesses)}


def label_maps(rng, rows):
    """Images of 16 by 16 pixels, in four patches that are each right or wrong as a whole."""
    return {name: x.repeat(8, 1).repeat(8, 2) for name, x in classes(rng, rows, 2, 2).items()}


def logits(rng, rows):
    labels = rng.random(rows) < 0.3
    return {"logits": np.float32(rng.normal(1.5 * labels - 1)), "labels": labels}


def numbers(rng, rows):
    labels = rng.normal(100, 1, rows)
    return {"labels": np.float32(labels), "predictions": np.float32(rng.normal(labels, 0.6))}


def queries(rng, rows):
    relevance = rng.choice(3, (rows, 20), p=[0.85, 0.1, 0.05]).astype(np.int32)
    return {"scores": np.float32(rng.normal(relevance)), "relevance": relevance}


def amounts(rng, rows):
    return {"values": np.float32(rng.gamma(9, size=rows))}


MATRIX = tm.ConfusionMatrix.with_classes(len(SHARES))
CASES = {  # The metric, its data, whether it needs ids, and the results to check.
    "F1": (MATRIX, classes, False, ["f1", "matthews"]),
    "AUROC": (tm.BinaryClassification, logits, False, ["auroc", "average_precision", "f1"]),
    "R2": (tm.Regression, numbers, False, ["r2", "pearson"]),
    "NDCG": (tm.Ranking.with_k(10), queries, False, ["ndcg", "mrr"]),
    "own": (Variation, amounts, True, ["variation"]),
    "IoU": (MATRIX, label_maps, True, ["iou"]),
    "quantiles": (tm.Histogram.with_buckets(range(31)), amounts, True, ["p50", "p90"]),
}


def coverage():
    """The truth is the metric of all trials' examples together."""
    print(f"How often value ± 1.96 stderr holds the truth, in {TRIALS} trials of {EXAMPLES}:")
    for name in [name for name in CASES if name in sys.argv] or CASES:
        cls, draw, needs_ids, keys = CASES[name]
        rng, results, pooled = np.random.default_rng(0), [], tm.Running(cls)
        measure = jax.jit(jax.vmap(tm.with_error(cls).from_model_output))
        for start in range(0, TRIALS * EXAMPLES, AT_ONCE * EXAMPLES):
            outputs = draw(rng, AT_ONCE * EXAMPLES)
            pooled.update(**outputs)
            if needs_ids:
                outputs["example_ids"] = start + np.arange(AT_ONCE * EXAMPLES)
            trials = {k: x.reshape(AT_ONCE, EXAMPLES, *x.shape[1:]) for k, x in outputs.items()}
            results.append(measure(**trials).compute())
        for key in keys:
            values, errors = (np.ravel([x[part][key] for x in results]) for part in PARTS)
            covered = np.mean(abs(values - pooled.compute()[key]) < 1.96 * errors)
            print(
                f"  {name}, {key}: {covered:.1%} ± {(covered * (1 - covered) / TRIALS) ** 0.5:.1%};"
                f" mean stderr over the true spread {errors.mean() / values.std():.3f}",
                flush=True,
            )


def steps(rows=256):
    """Measuring a batch and adding it to an Accumulator, and then reading that once."""
    with_ids = {"AUROC with ids": (tm.BinaryClassification, logits, True, None)}
    for name, (cls, draw, needs_ids, _) in (CASES | with_ids).items():
        outputs, taken = draw(RNG, rows), []
        ids = {"example_ids": np.arange(rows)} if needs_ids else {}
        for each, given in ((cls, outputs), (tm.with_error(cls), outputs | ids)):
            add = jax.jit(lambda acc, x, cls=each: acc.add(cls.from_model_output(**x)))
            acc = add(tm.Accumulator.create(jax.eval_shape(each.from_model_output, **given)), given)
            taken.append(seconds(add, acc, given, calls=5 if name in with_ids else 50))
        show(f"{name}, a step of {rows} rows", 1e3 * taken[0], " ms")
        show("  with its error", 1e3 * taken[1], " ms")
        show("  reading the logs", 1e3 * seconds(acc.compute_values, calls=1), " ms")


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
    for part in (coverage, steps, error_bars, groups):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
