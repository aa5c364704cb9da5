"""What users wrote against a release must keep working.

Each fixtures/interface-*.json is what `interface.PARTS` gave for that release. It never changes.
"""

import json
import re

import pytest

import t5x_metrics
from tests import api
from tests.compatibility import interface
from tests.compatibility.changes import breaking_changes
from tests.processes import ROOT

# MODEL is the checkpoint's model in these files, and may be built in any way that keeps a T5 a T5.
MAY_BE_REBOUND = {"eval.gin: MODEL", "infer.gin: MODEL", "finetune.gin: MODEL"}
# To correct a wrong result is no break. Each is a pattern of names, what was, and what is.
CORRECTED = [
    (".*", "keep_best_mode='min'", "keep_best_mode=None"),  # It kept the worst accuracy.
    # These are the checkpoint's unless they are set.
    (r"models\.\w+Model", "beam_size=1,", "beam_size=None,"),
    (r"models\.\w+Model", "length_penalty=1.0", "length_penalty=None"),
    (".*: BEAM_SIZE", "= 1", "= None"),
    (".*: LENGTH_PENALTY", "= 1.0", "= None"),
    ("models.load|cli.DataConfig", "chat=False", "chat=None"),
    ("models.load", "target_separator=' '", "target_separator=None"),
    ("(eval|infer).gin: CHAT", "False", "None"),
    ("(eval|infer).gin: INPUT_TEMPLATE", "{inputs}", "as trained"),
    ("(eval|infer).gin: TARGET_TEMPLATE", "{targets}", "as trained"),
    ("(eval|infer).gin: TARGET_SEPARATOR", "' '", "'as trained'"),
    # An attribute that held a method is called as the method is.
    ("tasks.TaskEvaluator.write_by_default_to", "", "(self, output_dir)"),
]
TINY_T5, ERRANDS = "tests/fixtures/tiny-t5", "tests/fixtures/errands-dev.csv"


@pytest.mark.parametrize("release", ["0.1", "0.2"])
@pytest.mark.parametrize("part", interface.PARTS)
def test_the_released_interface_is_kept(part, release):
    stored = json.loads((ROOT / f"tests/fixtures/interface-{release}.json").read_text())
    released = {name: "" if name in MAY_BE_REBOUND else text for name, text in stored[part].items()}
    for names, then, now in CORRECTED:
        for name in filter(re.compile(names).fullmatch, released):
            released[name] = released[name].replace(then, now)
    problems = breaking_changes(released, interface.PARTS[part]())
    assert not problems, "\n".join(f"{name}: {problem}" for name, problem in problems.items())


@pytest.mark.parametrize("binding", ["BEAM_SIZE", "T5Model.beam_size", "models.T5Model.beam_size"])
@pytest.mark.parametrize(
    ("name", "gin_file", "macros"),
    [
        ("eval", "eval.gin", ["CHECKPOINT_PATH", "EVAL_FILE", "EVAL_OUTPUT_DIR"]),
        ("infer", "infer.gin", ["CHECKPOINT_PATH", "INFER_FILE", "INFER_OUTPUT_DIR"]),
        ("train", "finetune.gin", ["INITIAL_CHECKPOINT_PATH", "TRAIN_FILE", "MODEL_DIR"]),
    ],
)
def test_a_binding_reaches_the_checkpoints_t5(command, tmp_path, name, gin_file, macros, binding):
    """The model refuses the value, which shows that it got it without compiling anything."""
    values = dict(zip(macros, [TINY_T5, ERRANDS, tmp_path], strict=True))
    if name == "train":
        values["TRAIN_STEPS"] = 1
    flags = [f"--gin.{macro}={value}" for macro, value in values.items()]
    printed = command(name, f"--gin_file={gin_file}", *flags, f"--gin.{binding}=-7", status=1)
    assert "beam_size" in printed.lower()
    assert "not -7" in printed


def test_the_reference_lists_what_is_exported():
    """A new export shows in the reference's diff, so that none becomes a promise by accident."""
    assert api.REFERENCE.read_text() == api.reference(), "Run `python -m tests.api`."


def test_no_module_is_public_by_accident():
    files = [path.relative_to(interface.PACKAGE) for path in interface.PACKAGE.rglob("*.py")]
    public = {path.as_posix() for path in files if not path.parts[0].startswith("_")}
    expected = {f"{name}.py" for name in [*interface.MODULES, "t5x_plugin"] if name != "tasks"}
    assert public == expected | {"tasks/__init__.py", "tasks/demo.py"}


def test_the_package_has_the_names_of_three_modules():
    names = {}
    for module in ("metrics", "summaries", "training"):
        names |= interface.exported(module)
    assert names == interface.exported("")
    assert t5x_metrics.metrics.Average is t5x_metrics.Average
