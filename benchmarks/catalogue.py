"""What the catalogue's metrics add to a step, and how close their results come."""

import time

import jax
import numpy as np
import scipy.special
import sklearn.metrics

import t5x_metrics as tm
from benchmarks.timing import ON_GPU

RNG = np.random.default_rng(0)
CLOCK = time.perf_counter if ON_GPU else time.process_time
Binary = tm.BinaryClassification
SCORES = {
    "logits of scale 1e-6": ("logits", lambda x: 1e-6 * x),
    "logits of scale 1e6": ("logits", lambda x: 1e6 * x),
    "logits of 20 ± 0.5": ("logits", lambda x: 20 + 0.5 * x),
    "log-normal logits": ("logits", lambda x: np.exp(4 * x)),
    "probabilities near 1": ("probabilities", lambda x: scipy.special.expit(9 + 1.5 * x)),
}


def step_seconds(cls, steps=100, **outputs):
    step = jax.jit(lambda acc, outputs: acc.add(cls.from_model_output(**outputs)), donate_argnums=0)
    outputs = jax.device_put(outputs)
    acc = tm.Accumulator.create(jax.eval_shape(cls.from_model_output, **outputs))
    acc = jax.block_until_ready(step(acc, outputs))
    start = CLOCK()
    for _ in range(steps):
        acc = step(acc, outputs)
    jax.block_until_ready(acc)
    return (CLOCK() - start) / steps


def costs():
    x = RNG.normal(size=(256, 10)).astype(np.float32)
    one = {"logits": x[:, 0], "labels": x[:, 1] > 0}
    cases = {
        "Average": (tm.Average, {"values": x[:, 0]}),
        "MovingAverage": (tm.MovingAverage, {"values": x[:, 0]}),
        "Regression": (tm.Regression, {"predictions": x[:, 0], "labels": x[:, 1]}),
        "Calibration": (tm.Calibration, {"logits": x, "labels": RNG.integers(10, size=len(x))}),
        "BinaryClassification": (Binary, one),
        "  with_bins(1024)": (Binary.with_bins(1024), one),
        "  with_labels(10)": (Binary.with_labels(10), {"logits": x, "labels": x > 1}),
    }
    for name, (cls, outputs) in cases.items():
        print(f"{name}: {1e3 * step_seconds(cls, **outputs):.3f} ms a step of {len(x)} examples")


def ranking_errors(size=500_000):
    references = {
        "auroc": sklearn.metrics.roc_auc_score,
        "average_precision": sklearn.metrics.average_precision_score,
    }
    for name, (kind, transform) in SCORES.items():
        found = {key: [] for key in references}
        for rate, shift in [(0.5, 0.3), (0.01, 2.5), (0.0001, 3.5)]:
            labels = RNG.random(size) < rate
            scores = transform(RNG.normal(size=size) + shift * labels).astype(np.float32)
            metric = Binary.from_model_output(labels=labels, **{kind: scores})
            results = tm.Accumulator.create(metric).add(metric).compute()
            for key, reference in references.items():
                error = abs(results[key] - reference(labels, scores))
                found[key].append((error, results[f"{key}_bound"]))
        for key, pairs in found.items():
            error, bound = np.max(pairs, axis=0)
            print(f"{name}, {key}: largest error {error:.1e}, largest bound {bound:.1e}")


def regression_errors(steps=10**6):
    labels = np.float32(2000 + RNG.normal(size=(steps, 2)))
    predictions = np.float32(labels + 0.5 * RNG.normal(size=labels.shape))

    def add(acc, step):
        return acc.add(tm.Regression.from_model_output(**step)), None

    empty = tm.Accumulator.create(tm.Regression.empty())
    results = jax.lax.scan(add, empty, {"predictions": predictions, "labels": labels})[0].compute()
    pair = np.float64([labels.ravel(), predictions.ravel()])
    for key, right in {
        "r2": sklearn.metrics.r2_score(*pair),
        "pearson": np.corrcoef(pair)[0, 1],
    }.items():
        print(f"2000 ± 1 over {steps:,} steps, {key}: error {abs(results[key] - right):.1e}")


if __name__ == "__main__":
    costs()
    ranking_errors()
    regression_errors()
