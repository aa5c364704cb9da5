"""Accumulating many of CLU's averages in four ways, around a trivial step and gradient steps."""

import functools

import clu.metrics
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import t5x_metrics as tm
from benchmarks.timing import race, show


def trivial_step(weights):
    return 0.5 * weights + 1


def gradient_step(weights, rows=32):
    """Of least squares, on a fixed batch."""
    inputs = np.random.default_rng(0).normal(size=(rows, len(weights))).astype(np.float32)
    gradient = jax.grad(lambda w: jnp.square(inputs @ w - 1).mean())(weights)
    return weights - 0.001 * gradient


def larger_gradient_step(weights):
    return gradient_step(weights, rows=200_000 // len(weights))


def with_values(update, x):
    x = update(x)
    return x, {f"m{i:04}": x[i] for i in range(len(x))}


def with_metrics(update, x):
    x, values = with_values(update, x)
    return x, {k: clu.metrics.Average.from_model_output(v) for k, v in values.items()}


def ours(update, count):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(x, acc):
        x, metrics = traced(x)
        return x, acc.add(metrics)

    traced = jax.jit(lambda x: with_metrics(update, x))
    empty = tm.Accumulator.create(jax.eval_shape(traced, jnp.zeros(count))[1])

    def run(x, steps):
        acc = jax.tree.map(jnp.copy, empty)
        for _ in range(steps):
            x, acc = step(x, acc)
        return acc

    return run, lambda acc: acc.compute()


def merge_after_step(update, count):
    step = jax.jit(lambda x: with_metrics(update, x), donate_argnums=0)
    merge = jax.jit(lambda a, b: {key: a[key].merge(b[key]) for key in a})

    def run(x, steps):
        total = None
        for _ in range(steps):
            x, metrics = step(x)
            total = metrics if total is None else merge(total, metrics)
        return total

    return run, lambda total: {key: metric.compute() for key, metric in total.items()}


def multi_metric(update, count):
    names = [f"m{i:04}" for i in range(count)]
    graph, empty = nnx.split(nnx.MultiMetric(**{k: nnx.metrics.Average(k) for k in names}))

    @functools.partial(jax.jit, donate_argnums=(0, 1))  # Split once, as Flax advises for speed.
    def step(x, state):
        x, values = with_values(update, x)
        metrics = nnx.merge(graph, state)
        metrics.update(**values)
        return x, nnx.state(metrics)

    def run(x, steps):
        state = jax.tree.map(jnp.copy, empty)
        for _ in range(steps):
            x, state = step(x, state)
        return state

    return run, lambda state: nnx.merge(graph, state).compute()


def fetch_each_step(update, count):
    step = jax.jit(lambda x: with_values(update, x), donate_argnums=0)

    def run(x, steps):
        totals = {}
        for _ in range(steps):
            x, values = step(x)
            for key, value in jax.device_get(values).items():
                totals[key] = totals.get(key, 0) + float(value) / steps
        return totals

    return run, lambda totals: totals


def without_metrics(update):
    step = jax.jit(update, donate_argnums=0)

    def run(x, steps):
        for _ in range(steps):
            x = step(x)
        return x

    return run


def start(count):
    return jnp.arange(count, dtype=jnp.float32)


def mean_in_float64(update, count, steps):
    step, history = jax.jit(update), [start(count)]
    for _ in range(steps):
        history.append(step(history[-1]))
    return np.mean(jax.device_get(history[1:]), axis=0, dtype=np.float64)


def compare(update, count, steps):
    ways = (ours, merge_after_step, multi_metric, fetch_each_step)
    built = {way.__name__: way(update, count) for way in ways}
    runs = {name: lambda run=run: run(start(count), steps) for name, (run, _) in built.items()}
    expected = mean_in_float64(update, count, steps)
    for name, (_, read) in built.items():
        values = [float(value) for _, value in sorted(read(runs[name]()).items())]
        np.testing.assert_allclose(values, expected, rtol=1e-4)
    bare = without_metrics(update)
    times = race(runs | {"bare": lambda: bare(start(count), steps)}, rounds=7)
    show(f"{count} metrics, {update.__name__}, ours", 1e6 * times["ours"] / steps, " us a step")
    show("  with no metrics", 1e6 * times["bare"] / steps, " us a step")
    for name in list(built)[1:]:
        show(f"  faster than {name}", times[name] / times["ours"], "x")


def from_nothing(way, count):
    jax.clear_caches()
    return way(trivial_step, count)[0](start(count), 2)


def main():
    for update in (larger_gradient_step, gradient_step, trivial_step):
        compare(update, count=10, steps=2000)
        compare(update, count=100, steps=400)
    compare(trivial_step, count=1000, steps=60)
    builds = {
        w.__name__: functools.partial(from_nothing, w, 1000) for w in (ours, merge_after_step)
    }
    times = race(builds, rounds=3, warm_up=False)
    show("tracing and compiling 1000 metrics, ours", times["ours"], " s")
    show("  faster than merge_after_step", times["merge_after_step"] / times["ours"], "x")


if __name__ == "__main__":
    main()
