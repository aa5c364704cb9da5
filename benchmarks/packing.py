"""Compares our packing with Grain's, on the same examples shuffled by Grain.

Run it with:  python -m benchmarks packing
"""

import grain
import numpy as np

from benchmarks.timing import race, show
from t5x_metrics._src.data.batches import TrainBatches
from t5x_metrics._src.data.encoder_decoder import ApartRows
from t5x_metrics._src.data.source import Example

LENGTHS, ROWS, BATCHES = {"inputs": 128, "targets": 24}, 32, 30


class Sentences(list):
    """Of about the lengths of SST-2's."""

    digest, uses_id_0 = "", False

    def __init__(self):
        sizes = np.random.default_rng(0).integers([5, 2], [45, 6], (20_000, 2))
        super().__init__(Example(np.ones(i, np.int32), np.ones(t, np.int32)) for i, t in sizes)


def main():
    source = Sentences()
    shuffled = grain.MapDataset.source(source).shuffle(0).repeat()
    shuffled = shuffled.map(lambda example: {name: getattr(example, name) for name in LENGTHS})
    packed = grain.experimental.FirstFitPackIterDataset(
        shuffled.to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct=LENGTHS,
        num_packing_bins=ROWS,
    )
    iterators = {
        "ours": (TrainBatches(source, ApartRows(LENGTHS), ROWS), "encoder_segment_ids"),
        "Grain": (iter(packed.batch(ROWS)), "inputs_segment_ids"),
    }
    counts = {name: [] for name in iterators}

    def reading(name):
        batches, segments = iterators[name]
        return lambda: counts[name].append(
            sum(next(batches)[segments].max(axis=1).sum() for _ in range(BATCHES))
        )

    times = race({name: reading(name) for name in iterators}, rounds=7)
    rates = {name: np.array(counts[name][1:]) / times[name] for name in iterators}
    for name, rate in rates.items():
        show(f"{name}, examples a second", rate)
        show(f"{name}, examples a row", np.array(counts[name]) / (ROWS * BATCHES))
    show("ours over Grain's", rates["ours"] / rates["Grain"])


if __name__ == "__main__":
    main()
