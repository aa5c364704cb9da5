"""Shows how the time and memory of reading a training file grow with its rows. Needs Linux.

Reading is all that precedes the first batch: checking and tokenising each row, or on a restart
finding the file's tokens in the cache.

Run it with:  python benchmarks/reading.py
"""

import concurrent.futures
import multiprocessing
import os
import pathlib
import random
import resource
import tempfile
import time

SIZES = (100_000, 1_000_000)
TEXT = "my new card has not arrived and I would like to know when the transfer will show"


def write(path, rows):
    draw, words = random.Random(0), TEXT.split()
    with path.open("w") as file:
        file.write("inputs,targets\n")
        for row in range(rows):  # Sorted by label.
            file.write(f'"{" ".join(draw.choices(words, k=18))}, {row}",{row * 10 // rows}\n')


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(path):
    os.environ["XDG_CACHE_HOME"] = str(path.parent / "cache")
    from t5x_metrics._src.data import source
    from t5x_metrics._src.data.batches import TrainBatches
    from t5x_metrics._src.data.encoder_decoder import ApartRows
    from t5x_metrics._src.data.encoders import Apart
    from t5x_metrics._src.data.files.pairs import PairReader
    from t5x_metrics._src.data.files.tables import Table
    from t5x_metrics._src.data.tokenized import Reading, tokenize
    from t5x_metrics._src.models.checkpoints import open_vocabulary

    vocabulary = open_vocabulary("google-t5/t5-small")

    def seconds_to_first_batch(file):
        start = time.process_time()
        examples = tokenize(
            Reading(Table(file), PairReader("{inputs}", "{targets}"), Apart(vocabulary))
        )
        lengths = source.training_lengths(source.count_lengths(examples.lengths()))
        next(TrainBatches(examples, ApartRows(lengths), 32))
        return time.process_time() - start

    write(path.with_stem("warm_up"), 100)
    seconds_to_first_batch(path.with_stem("warm_up"))
    before = peak_megabytes()
    return seconds_to_first_batch(path), seconds_to_first_batch(path), before, peak_megabytes()


def main():
    seconds = []
    for rows in SIZES:  # Each in a new process, which has a peak of its own.
        context = multiprocessing.get_context("spawn")
        with (
            tempfile.TemporaryDirectory() as folder,
            concurrent.futures.ProcessPoolExecutor(1, context) as pool,
        ):
            path = pathlib.Path(folder, "train.csv")
            write(path, rows)
            took, again, before, peak = pool.submit(measure, path).result()
            print(
                f"{rows:>9,} rows  {path.stat().st_size / 1e6:4.0f} MB  {took:5.1f} s of CPU, "
                f"{again:.1f} s on a restart  "
                f"peak memory {peak:.0f} MB ({before:.0f} MB before reading)",
                flush=True,
            )
        seconds.append(took)
    print(f"time ratio {seconds[1] / seconds[0]:.1f}")


if __name__ == "__main__":
    main()
