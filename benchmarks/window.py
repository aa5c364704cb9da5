"""The time and memory to read a window's metrics, after a thousand and a million steps."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

import t5x_metrics as tm
from benchmarks.timing import race, show

VALUES = jnp.array([2.3, 2.5])


def metrics():
    kinds = {"mean": tm.Average, "std": tm.Std, "sum": tm.Sum, "max": tm.Max}
    return {name: kind.from_model_output(VALUES) for name, kind in kinds.items()}


def main():
    add = jax.jit(lambda acc: acc.add(metrics()), donate_argnums=0)
    reads, memory = {}, {}
    for steps in (10**3, 10**6):
        acc = tm.Accumulator.create(metrics())
        for _ in range(steps):
            acc = add(acc)
        wide = np.asarray(VALUES, np.float64)
        expected = {"mean": wide.mean(), "std": wide.std(), "sum": steps * wide.sum(), "max": 2.5}
        for name, value in acc.compute().items():
            np.testing.assert_allclose(value, expected[name], rtol=1e-5)
        tracemalloc.start()
        acc.compute()
        on_device = sum(x.nbytes for x in jax.tree.leaves(acc))
        memory[steps] = (
            f"{on_device} B on the device, {tracemalloc.get_traced_memory()[1]} B to read"
        )
        tracemalloc.stop()
        reads[steps] = acc.compute
    times = race(reads, rounds=101)
    for steps in reads:
        show(f"after {steps} steps: {memory[steps]}, time", 1e3 * times[steps], " ms")
    show("time after 10^6 over time after 10^3", times[10**6] / times[10**3], "x")


if __name__ == "__main__":
    main()
