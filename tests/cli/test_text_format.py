"""A run and its export remember how their texts were made."""

import json

import pytest

from t5x_metrics import cli, models
from t5x_metrics._src.cli.configurables import data_of
from t5x_metrics._src.models.checkpoints import open_checkpoint
from t5x_metrics._src.models.text_format import PLAIN, fill_inputs, trained_format
from tests import logs, tiny_decoder
from tests.processes import ROOT

INTENT = {"input_template": "intent: {text}", "target_template": "{label}", "labels": {"1": "red"}}
CHOOSING = {"input_template": "Q: {q}", "choices": "{options}", "right_choice": "{gold}"}
TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.slow
def test_every_job_uses_the_runs_format(command, tmp_path):
    base, run = tiny_decoder.write_checkpoint(tmp_path / "base"), tmp_path / "run"
    file, lines = tmp_path / "dev.csv", tmp_path / "new.txt"
    file.write_text("text,label\n1,0\n2,1\n")
    lines.write_text("2\n1\n")
    command(
        *["train", "--gin_file=finetune.gin", f"--gin.INITIAL_CHECKPOINT_PATH={base}"],
        *[f"--gin.TRAIN_FILE={file}", f"--gin.MODEL_DIR={run}", "--gin.CHAT=True"],
        *["--gin.INPUT_TEMPLATE=the {text}!", "--gin.TARGET_TEMPLATE={label}"],
        *["--gin.LABELS={'0': 'red', '1': 'the hat'}", "--gin.TRAIN_STEPS=60"],
        *["--gin.LEARNING_RATE=0.03", "--gin.BATCH_SIZE=4"],
    )
    command("export", run, "--output", tmp_path / "export")

    printed = command(
        *["eval", "--gin_file=eval.gin", f"--gin.CHECKPOINT_PATH={run}", f"--gin.EVAL_FILE={file}"],
        f"--gin.EVAL_OUTPUT_DIR={tmp_path}/eval",
    )
    assert "warning" not in printed
    assert logs.rows(tmp_path / "eval", "inference_eval/dev")[-1]["accuracy"] == 100
    command(
        *["infer", "--gin_file=infer.gin", f"--gin.CHECKPOINT_PATH={tmp_path}/export"],
        *[f"--gin.INFER_FILE={lines}", f"--gin.INFER_OUTPUT_DIR={tmp_path}/infer"],
    )
    rows = logs.read_jsonl(tmp_path / "infer/new-predict.jsonl")
    assert [row["inputs"]["inputs_pretokenized"] for row in rows] == ["the 2!", "the 1!"]
    assert [row["prediction"] for row in rows] == ["the hat", "red"]
    assert models.load(run).predict(["2", {"text": 1}]) == ["the hat", "red"]


@pytest.fixture
def settled(tmp_path):
    """The settings that differ from the plain ones, for a file of one row."""

    def settle(trained, *rows, **given):
        (tmp_path / "text_format.json").write_text(json.dumps(trained))
        (tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = cli.DataConfig(eval_file=str(tmp_path / "dev.jsonl"), **given)
        tasks = data_of(data).as_trained(trained_format(open_checkpoint(tmp_path))).tasks.values()
        found = [{name: getattr(task, name) for name in PLAIN} for task in tasks]
        return [{k: x for k, x in own.items() if x not in (None, PLAIN[k])} for own in found]

    return settle


@pytest.mark.parametrize(
    ("trained", "row", "given", "expected"),
    [
        (INTENT, {"text": "a", "label": 1}, {}, INTENT),
        # Its words go around the default columns.
        (
            INTENT,
            {"inputs": "a", "targets": 1},
            {},
            {"input_template": "intent: {inputs}", "labels": {"1": "red"}},
        ),
        # What is given wins, even if it is the default.
        (
            INTENT | {"chat": True},
            {"inputs": "a", "label": 1},
            {"input_template": "{inputs}", "chat": False},
            {"target_template": "{label}", "labels": {"1": "red"}},
        ),
        # LABELS applies where the targets are its keys.
        (INTENT, {"text": "a", "label": "red"}, {}, {**INTENT, "labels": None}),
        (
            INTENT,
            {"text": "a", "gold": 1},
            {"target_template": "{gold}"},
            INTENT | {"target_template": "{gold}"},
        ),
        (INTENT, {"text": "a", "label": 1}, {"target_template": "{label}"}, INTENT),
        (
            INTENT,
            {"text": "a", "other": "b"},
            {"target_template": "{other}"},
            {"input_template": "intent: {text}", "target_template": "{other}"},
        ),
        # A benchmark has its own templates, and is read as the model reads.
        (
            INTENT | {"target_separator": "\n"},
            {"q": "a", "options": ["b", "c"], "gold": 0},
            CHOOSING,
            CHOOSING | {"target_separator": "\n"},
        ),
        (CHOOSING, {"q": "a", "options": ["b", "c"], "gold": 0}, {}, CHOOSING),
        ({"messages": "turns"}, {"turns": TURNS}, {}, {"messages": "turns", "chat": True}),
        ({"messages": "turns"}, {"inputs": "a", "targets": "b"}, {}, {"chat": True}),
        (
            {"chat": True},
            {"text": "a"},
            {"objective": "language_model"},
            {"objective": "language_model"},
        ),
        (
            {"objective": "language_model", "input_template": "{title}\n{text}"},
            {"title": "a", "text": "b"},
            {"objective": "language_model"},
            {"objective": "language_model", "target_template": "{title}\n{text}"},
        ),
    ],
)
def test_what_is_taken_from_the_run(settled, trained, row, given, expected):
    assert settled(trained, row, **given) == [{k: x for k, x in expected.items() if x}]


def test_each_task_is_settled_apart(settled, tmp_path):
    other = {"EVAL_FILE": str(tmp_path / "dev.jsonl"), "CHAT": None, "TARGET_TEMPLATE": "{text}"}
    assert settled(
        INTENT | {"chat": True}, {"text": "a", "label": 1}, eval_tasks={"other": other}
    ) == [
        INTENT | {"chat": True},
        {"input_template": "intent: {text}", "target_template": "{text}"},
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "label": 1}, "trained with INPUT_TEMPLATE='intent: {text}'"),
        ({"inputs": "intent: a", "label": 1}, "would get them twice"),
    ],
)
def test_a_file_that_does_not_suit_the_format_is_refused(settled, row, message):
    with pytest.raises(ValueError, match=message):
        settled(INTENT, row)


def test_labels_are_not_dropped_for_one_stray_target(settled):
    with pytest.raises(ValueError, match="'2' is not among the LABELS"):
        settled(INTENT, {"text": "a", "label": 1}, {"text": "b", "label": 2})


def test_inputs_from_python():
    assert fill_inputs([{"a": 1, "b": "x"}, TURNS], "{a} {b}", is_the_runs=True) == ["1 x", TURNS]
    assert fill_inputs(["Q: a"], "Q: {q}", is_the_runs=False) == ["Q: Q: a"]
    with pytest.raises(ValueError, match="would get them twice"):
        fill_inputs(["Q: a"], "Q: {q}", is_the_runs=True)
    with pytest.raises(ValueError, match="must be a dict of its columns"):
        fill_inputs(["a"], "{a} {b}", is_the_runs=True)


@pytest.mark.parametrize(
    ("run", "name", "value"),
    [("run-0.1-finetune", "input_template", "shop: {text}"), ("run-0.2-decoder", "chat", True)],
)
def test_runs_of_earlier_releases_remember_too(run, name, value):
    assert trained_format(open_checkpoint(ROOT / "tests/fixtures" / run))[name] == value
