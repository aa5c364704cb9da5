"""Training on the data of decoder-only models, and on plain text."""

import json
import uuid

import jax
import numpy as np
import pytest
import seqio
import tensorflow as tf

import t5x_metrics as tm
from t5x_metrics import models, tasks
from t5x_metrics._src.interop.seqio.converters import converter_for
from t5x_metrics._src.models.protocol import abilities_of
from tests import logs, tiny_decoder, tiny_text, toy

pytestmark = pytest.mark.slow
PAIRS = [("!", "! the cat"), ("the red hat", " red!"), ("he", " at")]  # "!" is id 0.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_decoder.write_checkpoint(tmp_path_factory.mktemp("decoder"))


def finetuning(checkpoint, file, run, *flags):
    return [
        *["train", "--gin_file=finetune.gin", f"--gin.INITIAL_CHECKPOINT_PATH={checkpoint}"],
        *[f"--gin.TRAIN_FILE={file}", f"--gin.EVAL_FILE={file}", f"--gin.MODEL_DIR={run}"],
        *["--gin.TRAIN_STEPS=60", "--gin.LEARNING_RATE=0.03", "--gin.BATCH_SIZE=4", *flags],
    ]


def last(run, collection):
    return logs.read_jsonl(run / collection / "metrics.jsonl")[-1]


def test_a_decoder_learns_its_chats_and_the_run_keeps_the_template(command, tmp_path):
    folder = tiny_decoder.write_checkpoint(tmp_path / "base")
    (
        folder / "generation_config.json"
    ).unlink()  # So, as in Qwen's base models, no EOS ends a turn.
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        for question, reply in [("1", "red"), ("2", "the hat")]
    ]
    file = tmp_path / "chats.jsonl"
    file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    command(*finetuning(folder, file, tmp_path / "run", "--gin.MESSAGES=messages"))
    assert last(tmp_path / "run", "inference_eval/chats")["accuracy"] == 100
    assert last(tmp_path / "run", "training_eval/chats")["accuracy"] == 1
    assert models.load(tmp_path / "run", chat=True).predict(["2", "1"], 8) == ["the hat", "red"]

    (tmp_path / "new.txt").write_text("1\n")
    command(
        *["infer", "--gin_file=infer.gin", f"--gin.CHECKPOINT_PATH={tmp_path / 'run'}"],
        *[f"--gin.INFER_FILE={tmp_path / 'new.txt'}", f"--gin.INFER_OUTPUT_DIR={tmp_path / 'out'}"],
    )
    assert logs.read_jsonl(tmp_path / "out/new-predict.jsonl")[0]["prediction"] == "red"
    models.export(tmp_path / "run", tmp_path / "exported")
    generation = json.loads((tmp_path / "exported/generation_config.json").read_text())
    assert generation["eos_token_id"] == [tiny_decoder.END_OF_TEXT, tiny_decoder.END_OF_TURN]


def test_a_decoder_learns_plain_text_that_is_longer_than_a_row(folder, command, tmp_path):
    file = tmp_path / "corpus.txt"
    file.write_text("abcdefgh" * 6 + "\n")
    flags = "--gin.OBJECTIVE=language_model", "--gin.TASK_FEATURE_LENGTHS={'targets': 16}"
    questions = tmp_path / "questions.csv"
    questions.write_text("inputs,targets\nabcd,efg\nabcdefg,hab\n")
    task = {"EVAL_FILE": str(questions), "OBJECTIVE": None, "TARGET_SEPARATOR": ""}
    benchmarks = {"next": task | {"CHOICES": ["hab", "efg"]}}
    flags += (f"--gin.EVAL_TASKS={benchmarks}",)
    printed = command(*finetuning(folder, file, tmp_path / "run", *flags))
    assert all(line.startswith("0 of ") for line in printed.splitlines() if "cut" in line)
    assert last(tmp_path / "run", "inference_eval/next")["accuracy"] == 100
    assert np.isfinite(last(tmp_path / "run", "training_eval/next")["loss"])
    assert last(tmp_path / "run", "inference_eval/corpus")["perplexity"] < 1.5


def test_t5_learns_by_span_corruption(command, tmp_path):
    file = tmp_path / "corpus.txt"
    file.write_text("red cat runs here\n" * 200)
    flags = "--gin.OBJECTIVE=span_corruption", "--gin.TASK_FEATURE_LENGTHS={'inputs': 32}"
    command(
        *finetuning(tiny_text.write_checkpoint(tmp_path / "t5"), file, tmp_path / "run", *flags)
    )
    first = logs.read_jsonl(tmp_path / "run/train/metrics.jsonl")[0]
    assert last(tmp_path / "run", "training_eval/corpus")["loss"] < 0.6 * first["loss"]


def seqio_task(vocabulary, pairs, metric_fns=()):
    names = ["inputs", "targets"]
    texts = dict(zip(names, map(list, zip(*pairs, strict=True)), strict=True))
    return seqio.Task(
        f"task_{uuid.uuid4().hex}",
        seqio.FunctionDataSource(
            lambda split, shuffle_files, seed=None: tf.data.Dataset.from_tensor_slices(texts),
            ["train", "validation"],
        ),
        {name: seqio.Feature(vocabulary, add_eos=False) for name in names},
        [seqio.preprocessors.tokenize],
        metric_fns=list(metric_fns),
    )


def test_a_packed_mixture_gives_each_task_the_loss_that_files_do(folder):
    vocabulary = tasks.load_vocabulary(folder)
    pairs = [PAIRS[0], ("", "!the hat")]
    parts = [seqio_task(vocabulary, [pair]) for pair in pairs]
    names = [part.name for part in parts]
    loaded = models.load(folder, target_separator="", task_names=names, partitioner=toy.mesh(1))
    mixture = seqio.Mixture("both", parts, default_rate=1.0)
    batch = next(tasks.train_batches(mixture, loaded.model, 4, {"inputs": 8, "targets": 16}))
    assert batch["decoder_segment_ids"].max() > 1
    _, metrics = jax.jit(loaded.model.loss_fn)(loaded.variables["params"], batch, None)
    losses = metrics["per_task"]["loss"].compute()
    scores = loaded.score(*zip(*pairs, strict=True))
    for name, score, (_, target) in zip(names, scores, pairs, strict=True):
        assert losses[name] == pytest.approx(-score / len(vocabulary.encode(target)), rel=1e-5)


def test_a_seqio_task_predicts_and_scores_as_files_do(folder):
    seen = {}

    def of_predictions(targets, predictions):
        seen["predictions"] = predictions
        return {}

    def of_scores(targets, scores):
        seen["scores"] = scores
        return {}

    inputs, targets = zip(*PAIRS, strict=True)
    options = {"target_separator": "", "partitioner": toy.mesh(1)}
    whole = models.load(folder, **options).predict(inputs, 6)
    stop = next(letter for text in whole for letter in text[1:] if letter.isascii())
    loaded = models.load(folder, stop=[stop], **options)
    task = seqio_task(tasks.load_vocabulary(folder), PAIRS, [of_predictions, of_scores])
    evaluator = tasks.TaskEvaluator(
        task, loaded.model, max_decode_length=6, partitioner=toy.mesh(1)
    )
    evaluator(tm.TrainState(0, loaded.variables["params"]), 0)
    assert list(seen["predictions"]) == [text.partition(stop)[0] for text in whole]
    np.testing.assert_allclose(seen["scores"], loaded.score(inputs, targets), atol=1e-4)


def converted(folder, inputs, targets):
    vocabulary = tasks.load_vocabulary(folder)
    model = abilities_of(models.DecoderModel(models.load_config(folder), vocabulary))
    converter = converter_for(seqio_task(vocabulary, PAIRS), model, pack=False)
    example = {"inputs": np.array(inputs, np.int32), "targets": np.array(targets, np.int32)}
    rows = converter(tf.data.Dataset.from_tensors(example), {"inputs": 200, "targets": 2})
    return next(rows.as_numpy_iterator())


@pytest.mark.parametrize("targets", [[], [7, 8]])
def test_a_seqio_prompt_is_whole_with_a_target_or_without_one(folder, targets):
    row = converted(folder, [5, 0, 6], targets)
    assert row["decoder_input_tokens"][: row["decoder_prompt_lengths"]].tolist() == [5, 0, 6]


@pytest.mark.parametrize(
    ("inputs", "message"), [([5] * 128, "context of 128 tokens"), ([272], "room for only 272")]
)
def test_a_seqio_example_that_the_model_cannot_read_is_refused(folder, inputs, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        converted(folder, inputs, [7, 8])
