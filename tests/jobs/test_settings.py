"""Each setting is declared once, and all else about it follows from there."""

import dataclasses
import inspect
import pickle

import pytest

import t5x_metrics as tm
from t5x_metrics import cli
from t5x_metrics._src.base.shipped import shipped_macros
from t5x_metrics._src.jobs import settings
from t5x_metrics._src.jobs.task import SETTINGS, DataSettings
from t5x_metrics._src.models.text_format import PLAIN
from tests.settings import MANUAL, generated

ROWS = [{"inputs": "a", "targets": "b", "predictions": "b"}]


def test_the_gin_files_and_the_manual_are_current():
    stale = [path.name for path, text in generated().items() if path.read_text() != text]
    assert not stale, "Run `python -m tests.settings`."
    macros = {each.macro for each in SETTINGS.values() if each.is_macro}
    assert macros == shipped_macros()
    remembered = {name for name, each in SETTINGS.items() if each.is_remembered and each.is_macro}
    assert remembered <= PLAIN.keys()
    assert not [name for name in macros if f"| `{name}` |" not in MANUAL.read_text()]


@pytest.mark.parametrize(
    ("group", "function"),
    [
        (settings.ModelSettings, tm.models.T5Model),
        (settings.ModelSettings, tm.models.DecoderModel),
        (settings.TrainerSettings, tm.Trainer),
        (settings.ScheduleSettings, tm.train),
        (settings.DeviceSettings, tm.Partitioner),
        (DataSettings, cli.DataConfig),
    ],
)
def test_each_setting_reaches_an_argument_and_admits_its_default(group, function):
    defaults = group(**group().values()).keywords()
    assert defaults.keys() <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tm.TextTask(ROWS, metric=["f1"]), "no argument `metric`. Did you mean `metrics`?"),
        (lambda: tm.TextTask(ROWS, METRICS=["f1"]), "Did you mean `metrics`?"),
        (lambda: tm.TextTask(ROWS, epochs=1), "`epochs` is an argument of `finetune`."),
        (lambda: tm.TextTask(ROWS, eval_file="a"), "eval_file is the argument `data`."),
        (lambda: tm.TextTask(ROWS, zzz=1), "It has: beam_size, chat,"),
        (lambda: tm.evaluate("m", [], lora_rank=2), "`lora_rank` is an argument of `finetune`."),
        (lambda: tm.infer("m", [], metrics=[]), "of `finetune`, `evaluate`, `score`."),
        (lambda: tm.evaluate("m", [], eval_batches={}), "Only the commands have eval_batches."),
        (lambda: tm.finetune("m", None, "a", keep_bets=1), "Did you mean `keep_best`?"),
        (lambda: tm.finetune("m", None, "a", seed=1), "no argument `seed`"),
        (lambda: tm.finetune("m", None, "a"), "Give either `epochs` or `train_steps`"),
        (lambda: tm.finetune("m", "a.csv", "a", epochs=1), "`task` must be one TextTask"),
        (lambda: tm.score("a.csv"), "`tasks` must be a TextTask or a list of them"),
        (lambda: tm.evaluate(None, tm.TextTask(ROWS)), "`model` must be a Hugging Face name"),
    ],
)
def test_an_unknown_or_misplaced_argument_names_the_nearest(call, message):
    with pytest.raises(TypeError) as raised:
        call()
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("chat", "yes", "must be True or False, not 'yes'."),
        ("num_shots", -1, "must be a whole number of at least 0, not -1."),
        ("num_shots", True, "must be a whole number, not True."),
        ("cut_inputs", "left", "must be one of ['start', 'end'], not 'left'."),
        ("slice_by", [1], "must be a text or a list like ['a', 'b'], not [1]."),
        ("labels", ["no"], "must be a dict, not ['no']."),
    ],
)
def test_a_wrong_type_is_named_as_its_caller_spells_it(name, value, message):
    with pytest.raises(ValueError) as from_python:
        tm.TextTask(ROWS, **{name: value})
    with pytest.raises(ValueError) as from_gin:
        cli.DataConfig(eval_file="a.csv", **{name: value})
    assert str(from_python.value) == f"`{name}` {message}"
    assert str(from_gin.value) == f"{name.upper()} {message}"


def test_an_error_from_far_below_is_respelled_both_ways(command, tmp_path):
    file = tmp_path / "LABELS.csv"
    file.write_text("targets,predictions\nSTOP,b\n")
    with pytest.raises(ValueError) as raised:
        tm.score(tm.TextTask(file, labels={"a": "b"}))
    assert f"{file}, line 2: the target 'STOP' is not among the `labels`" in str(raised.value)
    flags = [f"--gin.EVAL_FILE={file}", f"--gin.EVAL_OUTPUT_DIR={file}", "--gin.LABELS={'a': 'b'}"]
    printed = command("score", "--gin_file=score.gin", *flags, status=1)
    assert f"{file} is a file. EVAL_OUTPUT_DIR must be a folder." in printed
    with pytest.raises(ValueError, match=r"is a file\. `output_dir` must be a folder"):
        tm.score(tm.TextTask(file), file)


@pytest.mark.parametrize(
    ("text", "in_python", "in_a_command"),
    [
        ("Set `remat` (REMAT).", "Set `remat`.", "Set REMAT."),
        (
            "`train_steps` or `epochs` (TRAIN_STEPS, EPOCHS)",
            "`train_steps` or `epochs`",
            "TRAIN_STEPS or EPOCHS",
        ),
        ("the run's CHAT, the model's", "the run's `chat`, the model's", None),
        ("Set CHAT=True in a new MODEL_DIR.", "Set chat=True in a new `model_dir`.", None),
        ("its INITIAL_CHECKPOINT_PATH", "its `model`", None),
        ("`top_k` is 0", None, "TOP_K is 0"),
        ("`labels` has 3 axes, in JSON", None, None),
        ("a/STOP/b, STOP.csv, 'a STOP'", None, None),
    ],
)
def test_respelling(text, in_python, in_a_command):
    assert SETTINGS.respell(text, as_macros=False) == (in_python or text)
    assert SETTINGS.respell(text, as_macros=True) == (in_a_command or text)


def test_a_task_is_a_frozen_value():
    rows = [dict(row) for row in ROWS]
    task = tm.TextTask(rows, metrics=["f1"])
    rows[0]["targets"] = "changed"
    assert task == tm.TextTask(ROWS, metrics=["f1"]) == pickle.loads(pickle.dumps(task))
    assert task != task.replace(name="other") != task.replace(chat=True)
    assert (task.name, task.metrics, task.num_shots) == ("data", ["f1"], None)
    with pytest.raises(AttributeError, match="is frozen"):
        task.metrics = []
    assert not dataclasses.is_dataclass(task)  # `replace` would give it every default as its own.
