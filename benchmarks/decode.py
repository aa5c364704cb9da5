"""Greedy decoding with t5-small, from texts to texts, against transformers' `generate`."""

import functools
import logging
import os
import pathlib
import time

import jax
import numpy as np
import seqio

import t5x_metrics as tm
from benchmarks.timing import DTYPE, ON_GPU, has_peer, race, seconds, show
from t5x_metrics import models, tasks

NAME, BATCH_SIZE = "google-t5/t5-small", 32


def data_sets(folder):
    def lines(name):
        return (folder / "data" / name).read_text().split("\n")[:-1]

    english, german = (lines(f"wmt14/newstest2014.{side}")[:200] for side in ("eng", "deu"))
    rows = [line.split("\t") for line in lines("sst2/dev.tsv")[1:]]
    return {
        "newstest2014": ([f"translate English to German: {line}" for line in english], german),
        "SST-2": (
            [f"sst2 sentence: {sentence}" for sentence, _ in rows],
            [["negative", "positive"][int(label)] for _, label in rows],
        ),
    }


def ours(inputs, targets):
    """A whole evaluation through seqio, with a metric that only keeps the predictions."""
    kept = []

    def keep(targets, predictions):
        kept[:] = predictions
        return {}

    vocabulary = tasks.load_vocabulary(NAME)
    model = models.T5Model(models.load_config(NAME), vocabulary, dtype=DTYPE)
    rows = [{"inputs": a, "targets": b} for a, b in zip(inputs, targets, strict=True)]
    task = tasks.file_task(vocabulary, eval_file=rows, metrics=[])
    task = seqio.Task(
        task.name, task.source, task.output_features, task.preprocessors, None, [keep]
    )
    partitioner = tm.Partitioner(devices=jax.devices()[:1])
    evaluator = tasks.TaskEvaluator(task, model, batch_size=BATCH_SIZE, partitioner=partitioner)
    state = tm.TrainState(0, jax.device_put(models.load_variables(NAME)["params"]))

    def run():
        evaluator(state, 0)
        return kept

    return run


def theirs(inputs, sort):
    import torch
    import transformers

    torch.set_float32_matmul_precision("high" if ON_GPU else "highest")  # As JAX's default.
    device = "cuda" if ON_GPU else "cpu"
    model = transformers.T5ForConditionalGeneration.from_pretrained(NAME, dtype=DTYPE).to(device)
    vocabulary = tasks.load_vocabulary(NAME)

    encoded = [torch.tensor([*vocabulary.encode(text), 1]) for text in inputs]

    def run():
        order = sorted(range(len(inputs)), key=lambda i: len(encoded[i]) if sort else i)
        texts = {}
        for start in range(0, len(order), BATCH_SIZE):
            rows = order[start : start + BATCH_SIZE]
            batch = torch.nn.utils.rnn.pad_sequence([encoded[i] for i in rows], True).to(device)
            tokens = model.generate(batch, attention_mask=batch != 0, max_new_tokens=256)
            texts.update(zip(rows, map(vocabulary.decode, tokens[:, 1:].tolist()), strict=True))
        return [texts[i] for i in range(len(inputs))]

    return run


def main():
    logging.getLogger("absl").setLevel(logging.ERROR)
    if "T5X_METRICS_REFERENCE_DIR" not in os.environ:
        print("Left out: set T5X_METRICS_REFERENCE_DIR to a folder with data/wmt14 and data/sst2.")
        return
    folder = pathlib.Path(os.environ["T5X_METRICS_REFERENCE_DIR"])
    for name, (inputs, targets) in data_sets(folder).items():
        start = time.perf_counter()
        runs = {"ours": ours(inputs, targets)}
        print(f"{name}: start-up {time.perf_counter() - start:.1f} s")
        first = seconds(runs["ours"])
        if has_peer("transformers", "torch"):
            theirs(inputs[:BATCH_SIZE], True)()  # To warm up.
            runs |= {"sorted": theirs(inputs, True), "in file order": theirs(inputs, False)}
        outputs = {}

        def keeping(key, run, outputs=outputs):
            outputs[key] = run()

        times = race({k: functools.partial(keeping, k, run) for k, run in runs.items()}, 3, False)
        print(f"  compiling: {first - np.median(times['ours']):.1f} s")
        show("  ours", times["ours"], " s")
        for key in list(runs)[1:]:
            same = np.sum(np.array(outputs[key]) == np.array(outputs["ours"]))
            # Rounding may settle a near tie the other way.
            assert same >= len(inputs) * (0.98 if DTYPE == "float32" and not ON_GPU else 0.6), same
            show(f"  transformers, {key}, {same} of {len(inputs)} equal", times[key], " s")
            show("    ours is faster by", times[key] / times["ours"], "x")


if __name__ == "__main__":
    main()
