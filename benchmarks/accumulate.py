"""Accumulating many of CLU's averages around a trivial step, in four ways."""

import functools

import clu.metrics
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import t5x_metrics as tm
from benchmarks.timing import race, show


def trivial_step(x):
    x = 0.5 * x + 1
    return x, {f"m{i:04}": x[i] for i in range(len(x))}


def step_with_metrics(x):
    x, values = trivial_step(x)
    return x, {k: clu.metrics.Average.from_model_output(v) for k, v in values.items()}


def ours(count):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(x, acc):
        x, metrics = traced(x)
        return x, acc.add(metrics)

    traced = jax.jit(lambda x: step_with_metrics(x))
    empty = tm.Accumulator.create(jax.eval_shape(traced, jnp.zeros(count))[1])

    def run(x, steps):
        acc = jax.tree.map(jnp.copy, empty)
        for _ in range(steps):
            x, acc = step(x, acc)
        return acc

    return run, lambda acc: acc.compute()


def merge_after_step(count):
    step = jax.jit(lambda x: step_with_metrics(x), donate_argnums=0)
    merge = jax.jit(lambda a, b: {key: a[key].merge(b[key]) for key in a})

    def run(x, steps):
        total = None
        for _ in range(steps):
            x, metrics = step(x)
            total = metrics if total is None else merge(total, metrics)
        return total

    return run, lambda total: {key: metric.compute() for key, metric in total.items()}


def multi_metric(count):
    names = [f"m{i:04}" for i in range(count)]
    graph, empty = nnx.split(nnx.MultiMetric(**{k: nnx.metrics.Average(k) for k in names}))

    @functools.partial(jax.jit, donate_argnums=(0, 1))  # Split once, as Flax advises for speed.
    def step(x, state):
        x, values = trivial_step(x)
        metrics = nnx.merge(graph, state)
        metrics.update(**values)
        return x, nnx.state(metrics)

    def run(x, steps):
        state = jax.tree.map(jnp.copy, empty)
        for _ in range(steps):
            x, state = step(x, state)
        return state

    return run, lambda state: nnx.merge(graph, state).compute()


def fetch_each_step(count):
    step = jax.jit(lambda x: trivial_step(x), donate_argnums=0)

    def run(x, steps):
        totals = {}
        for _ in range(steps):
            x, values = step(x)
            for key, value in jax.device_get(values).items():
                totals[key] = totals.get(key, 0) + float(value) / steps
        return totals

    return run, lambda totals: totals


def start(count):
    return jnp.arange(count, dtype=jnp.float32)


def from_nothing(way, count):
    jax.clear_caches()
    return way(count)[0](start(count), 2)


def main():
    for count, steps in [(10, 2000), (100, 400), (1000, 60)]:
        ways = {
            w.__name__: w(count) for w in (ours, merge_after_step, multi_metric, fetch_each_step)
        }
        runs = {k: lambda r=r, n=count, s=steps: r(start(n), s) for k, (r, _) in ways.items()}
        expected = 2 + (np.arange(count) - 2) * (1 - 0.5**steps) / steps
        for name, (_, read) in ways.items():
            values = [float(value) for _, value in sorted(read(runs[name]()).items())]
            np.testing.assert_allclose(values, expected, rtol=1e-4)
        times = race(runs, rounds=7)
        show(f"{count} metrics, ours", 1e6 * times["ours"] / steps, " us a step")
        for name in list(ways)[1:]:
            show(f"  faster than {name}", times[name] / times["ours"], "x")
    builds = {
        w.__name__: functools.partial(from_nothing, w, 1000) for w in (ours, merge_after_step)
    }
    times = race(builds, rounds=3, warm_up=False)
    show("tracing and compiling 1000 metrics, ours", times["ours"], " s")
    show("  faster than merge_after_step", times["merge_after_step"] / times["ours"], "x")


if __name__ == "__main__":
    main()
