"""A step of flan-t5-small with the statistics of each parameter, against one without."""

import numpy as np

import t5x_metrics as tm
from benchmarks.step import WINDOW, make_batch, make_trainer, stepper
from benchmarks.timing import race, show


def main():
    computers = {"off": None, "on": tm.WeightMetricsComputer()}
    steps = {
        name: stepper(make_trainer(weight_metrics_computer=computer), make_batch())
        for name, computer in computers.items()
    }
    np.testing.assert_allclose(*([step(1), step(1)] for step in steps.values()), rtol=1e-3)
    times = race(steps, rounds=15, warm_up=False)
    show("off", times["off"] / WINDOW, " s")
    show("on is slower by", 100 * (times["on"] / times["off"] - 1), "%")


if __name__ == "__main__":
    main()
