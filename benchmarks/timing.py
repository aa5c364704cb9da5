"""Times contenders in turn, so that a machine's changing speed hits all of them alike."""

import importlib.util
import os
import time

import jax
import numpy as np

DTYPE = os.environ.get("BENCH_DTYPE", "float32")
ON_GPU = jax.default_backend() == "gpu"


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def race(contenders, rounds, warm_up=True):
    """Returns each contender's seconds, one for each round."""
    for function in contenders.values() if warm_up else []:
        seconds(function)
    times = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(seconds(contenders[name]))
    return {name: np.array(found) for name, found in times.items()}


def show(label, samples, unit=""):
    """Prints the median, and the quartiles as its spread."""
    low, median, high = np.percentile(samples, [25, 50, 75])
    print(f"{label}: {median:.4g}{unit} ({low:.4g} to {high:.4g})", flush=True)


def has_peer(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    if missing:
        print(f"Left out: {modules[0]}, since {missing[0]} cannot be imported.")
    return not missing


print(f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}, {DTYPE}")
