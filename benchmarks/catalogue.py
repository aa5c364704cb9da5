"""What the catalogue's metrics add to a step beside the peers', and how close their results come.

Words after the command choose among the cases, as in `python -m benchmarks.catalogue Binary`.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special
import sklearn.metrics

import t5x_metrics as tm
from benchmarks.timing import ON_GPU, has_peer, race, seconds

RNG = np.random.default_rng(0)
ROUNDS = 3
Binary = tm.BinaryClassification
SCORES = {
    "logits of scale 1e-6": ("logits", lambda x: 1e-6 * x),
    "logits of scale 1e6": ("logits", lambda x: 1e6 * x),
    "logits of 20 ± 0.5": ("logits", lambda x: 20 + 0.5 * x),
    "log-normal logits": ("logits", lambda x: np.exp(4 * x)),
    "probabilities near 1": ("probabilities", lambda x: scipy.special.expit(9 + 1.5 * x)),
}


class Case(NamedTuple):
    """A peer is a function of its module, which gives a function that adds a batch `x, y`."""

    name: str
    metric: Any
    keywords: tuple[str, ...]
    batch: Callable[[], tuple[np.ndarray, np.ndarray]]
    torchmetrics: Callable[..., Any] | None = None
    metrax: Callable[..., Any] | None = None
    channels_first: bool = False  # For torch.


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def classes(count, *shape):
    return RNG.integers(count, size=shape, dtype=np.int32)


def updating(*metrics):
    return lambda x, y: [metric.update(x, y) for metric in metrics]


def retrieving(module):
    """Its `update` only keeps the rows, so the work is in `compute`."""
    import torch

    metric = module.retrieval.RetrievalNormalizedDCG(top_k=10)
    return lambda x, y: metric(x, y, torch.arange(len(x))[:, None].expand(x.shape))


def frechet(module):
    import torch
    from torchmetrics.image.fid import FrechetInceptionDistance

    class Features(torch.nn.Identity):
        num_features = 2048

    metric = FrechetInceptionDistance(Features())
    return lambda x, y: (metric.update(x, real=False), metric.update(y, real=True))


def areas(module, task, **options):
    """With metrax's 200 fixed thresholds. Without any, it keeps every score."""
    return updating(module.AUROC(task, thresholds=200, validate_args=False, **options))


def matrix(count):
    options = {"num_classes": count, "validate_args": False}
    return lambda module: updating(module.ConfusionMatrix("multiclass", **options))


def cases():
    logits, values = ("logits", "labels"), ("predictions", "labels")
    images = 4, 128, 128, 3
    regression = "MeanSquaredError MeanAbsoluteError MeanAbsolutePercentageError R2Score"
    return [
        Case("Average, 256", tm.Average, ("values", "weights"), lambda: abs(normal(2, 256))),
        Case(
            "Regression, 256",
            tm.Regression,
            values,
            lambda: normal(2, 256),
            lambda m: updating(
                *(getattr(m, x)() for x in [*regression.split(), "PearsonCorrCoef"])
            ),
            lambda m: m.RSQUARED.from_model_output,
        ),
        Case(
            "Calibration, 256 x 10",
            tm.Calibration,
            logits,
            lambda: (normal(256, 10), classes(10, 256)),
        ),
        Case(
            "BinaryClassification, 256",
            Binary,
            logits,
            lambda: (normal(256), classes(2, 256)),
            lambda m: areas(m, "binary"),
            lambda m: lambda x, y: m.AUCROC.from_model_output(jax.nn.sigmoid(x), y),
        ),
        Case(
            "BinaryClassification, 256 x 10 labels",
            Binary.with_labels(10),
            logits,
            lambda: (normal(256, 10), classes(2, 256, 10)),
            lambda m: areas(m, "multilabel", num_labels=10),
        ),
        *(
            Case(
                f"OneVsRest, 256 x {count}",
                tm.OneVsRest.with_classes(count),
                logits,
                lambda count=count: (normal(256, count), classes(count, 256)),
                functools.partial(areas, task="multiclass", num_classes=count),
            )
            for count in (10, 1000)
        ),
        Case(
            "ConfusionMatrix, 8 x 256 x 256 of 21 classes",
            tm.ConfusionMatrix.with_classes(21),
            values,
            lambda: classes(21, 2, 8, 256, 256),
            matrix(21),
            lambda m: lambda x, y: m.IoU.from_model_output(x, y, 21, np.arange(21)),
        ),
        Case(
            "ConfusionMatrix, 4 x 256 x 256 x 21 logits",
            tm.ConfusionMatrix,
            logits,
            lambda: (normal(4, 256, 256, 21), classes(21, 4, 256, 256)),
            matrix(21),
            channels_first=True,
        ),
        Case(
            "ConfusionMatrix, 256 x 1000 logits",
            tm.ConfusionMatrix,
            logits,
            lambda: (normal(256, 1000), classes(1000, 256)),
            matrix(1000),
        ),
        Case(
            "Ranking, 256 x 1000",
            tm.Ranking.with_k(10),
            ("scores", "relevance"),
            lambda: (normal(256, 1000), np.int32(classes(50, 256, 1000) == 0)),
            retrieving,
            lambda m: lambda x, y: m.NDCGAtK.from_model_output(x, y, np.array([10])),
        ),
        Case(
            "ImageQuality, 4 x 128 x 128 x 3",
            tm.ImageQuality.with_range(1),
            values,
            lambda: RNG.random((2, *images), np.float32),
            lambda m: updating(m.image.StructuralSimilarityIndexMeasure(data_range=1.0)),
            lambda m: lambda x, y: m.SSIM.from_model_output(x, y, 1.0),
            channels_first=True,
        ),
        Case(
            "ImageQuality without SSIM",
            tm.ImageQuality.with_range(1, ssim=False),
            values,
            lambda: RNG.random((2, *images), np.float32),
            lambda m: updating(m.image.PeakSignalNoiseRatio(data_range=1.0)),
            lambda m: lambda x, y: m.PSNR.from_model_output(x, y, 1.0),
            channels_first=True,
        ),
        Case(
            "FrechetDistance, 256 x 2048",
            tm.FrechetDistance.with_features(2048),
            values,
            lambda: normal(2, 256, 2048),
            frechet,
        ),
    ]


def jax_step(measure, create, add, batches):
    """Returns a function that takes one step. Its first call traces and compiles."""
    step = jax.jit(lambda state, batch: add(state, measure(*batch)), donate_argnums=0)
    batches, state = itertools.cycle(jax.device_put(batches)), []

    def take():
        batch = next(batches)
        state.append(step(state.pop() if state else create(jax.eval_shape(measure, *batch)), batch))
        return state[0]

    return take


def torch_step(case, batches):
    import torch
    import torchmetrics

    def convert(array):
        tensor = torch.tensor(array, dtype=torch.long if array.dtype.kind == "i" else None)
        return (
            tensor.movedim(-1, 1).contiguous()
            if case.channels_first and array.ndim == 4
            else tensor
        )

    update = case.torchmetrics(torchmetrics)
    batches = itertools.cycle([list(map(convert, batch)) for batch in batches])
    return lambda: update(*next(batches)) is None


def contenders(case, peers):
    # Many small batches, since a CPU learns the branches of a sort that it repeats.
    batches = [tuple(case.batch())]
    batches += [tuple(case.batch()) for _ in range(100 if batches[0][0].size < 10**4 else 1)]

    def ours(*batch):
        return case.metric.from_model_output(**dict(zip(case.keywords, batch, strict=True)))

    steps = {"ours": jax_step(ours, tm.Accumulator.create, tm.Accumulator.add, batches)}
    if case.torchmetrics and "torchmetrics" in peers:
        steps["torchmetrics"] = torch_step(case, batches)
    if case.metrax and "metrax" in peers:
        import metrax

        def zeros(shapes):
            return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), shapes)

        steps["metrax"] = jax_step(case.metrax(metrax), zeros, lambda a, b: a.merge(b), batches)
    return steps


def repeated(step, times):
    for _ in range(times):
        result = step()
    return result


def costs(words):
    peers = [name for name in ("metrax", "torchmetrics")[: 1 if ON_GPU else 2] if has_peer(name)]
    jax.jit(lambda x: x + 1)(0)  # The first compilation also starts the compiler.
    for case in cases():
        if words and not any(word in case.name for word in words):
            continue
        steps = contenders(case, peers)
        first = {name: seconds(step) for name, step in steps.items()}
        counts = {name: int(np.clip(0.1 / seconds(step), 1, 100)) for name, step in steps.items()}
        rounds = {name: functools.partial(repeated, steps[name], counts[name]) for name in steps}
        times = {
            name: np.median(x) / counts[name]
            for name, x in race(rounds, ROUNDS, warm_up=False).items()
        }
        print(f"{case.name}: {1e3 * times['ours']:.3g} ms a step, {first['ours']:.2g} s to compile")
        for name in list(steps)[1:]:
            line = f"  {name} takes {times[name] / times['ours']:.3g} times as long"
            compiling = f", and {first[name] / first['ours']:.2g} to compile"
            print(line + compiling * (name == "metrax"), flush=True)


def ranking_errors(size=500_000):
    rng = np.random.default_rng(0)
    references = {
        "auroc": sklearn.metrics.roc_auc_score,
        "average_precision": sklearn.metrics.average_precision_score,
    }
    for name, (kind, transform) in SCORES.items():
        found = {key: [] for key in references}
        for rate, shift in [(0.5, 0.3), (0.01, 2.5), (0.0001, 3.5)]:
            labels = rng.random(size) < rate
            scores = transform(rng.normal(size=size) + shift * labels).astype(np.float32)
            metric = Binary.from_model_output(labels=labels, **{kind: scores})
            results = tm.Accumulator.create(metric).add(metric).compute()
            for key, reference in references.items():
                error = abs(results[key] - reference(labels, scores))
                found[key].append((error, results[f"{key}_bound"]))
        for key, pairs in found.items():
            error, bound = np.max(pairs, axis=0)
            print(f"{name}, {key}: largest error {error:.1e}, largest bound {bound:.1e}")


def regression_errors(steps=10**6):
    rng = np.random.default_rng(0)
    labels = np.float32(2000 + rng.normal(size=(steps, 2)))
    predictions = np.float32(labels + 0.5 * rng.normal(size=labels.shape))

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
    costs(sys.argv[1:])
    if not sys.argv[1:]:
        ranking_errors()
        regression_errors()
