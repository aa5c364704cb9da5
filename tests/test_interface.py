"""What is public is so on purpose, and gin reaches it by each of its names."""

import pytest

import t5x_metrics
from tests import api, interface

TINY_T5, ERRANDS = "tests/fixtures/tiny-t5", "tests/fixtures/errands-dev.csv"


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


def test_the_package_has_the_names_of_four_modules():
    names = {}
    for module in interface.AT_THE_TOP:
        names |= interface.exported(module)
    assert names == interface.exported("")
    assert t5x_metrics.metrics.Average is t5x_metrics.Average
