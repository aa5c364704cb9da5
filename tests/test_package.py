import doctest
import importlib
import json
import pathlib
import re
import shutil
import sys
import tempfile
import zipfile

import pytest

from tests import processes
from tests.processes import ROOT

PUBLIC = [
    "metrics",
    "summaries",
    "training",
    "testing",
    "models",
    "tasks",
    "reports",
    "t5x_plugin",
    "cli",
]


@pytest.mark.slow
def test_training_from_gin_on_plain_batches_never_imports_tensorflow(tmp_path):
    flags = ["train", "--gin_file=examples/own_model.gin", f"--gin.MODEL_DIR={tmp_path}"]
    script = (
        "import sys, t5x_metrics.cli, t5x_metrics.testing\n"
        f"assert t5x_metrics.cli.main({[*flags, '--gin.TRAIN_STEPS=2']}) == 0\n"
        "assert 'tensorflow' not in sys.modules"
    )
    processes.run([sys.executable, "-c", script])


@pytest.mark.parametrize("layer", PUBLIC)
def test_each_public_name_has_an_example(layer):
    if layer == "t5x_plugin":
        pytest.importorskip("t5x", reason="T5X is not installed")
    module = importlib.import_module(f"t5x_metrics.{layer}")
    for name in set(module.__all__) - {"MetricsMap", "Scalar"}:  # Type aliases.
        assert doctest.DocTestParser().get_examples(getattr(module, name).__doc__), name


@pytest.mark.online  # pip fetches setuptools to build it.
def test_the_wheel_holds_every_module_and_gin_file(tmp_path):
    source = tmp_path / "source"
    for name in ("t5x_metrics", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, source)
    processes.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source])
    (wheel,) = tmp_path.glob("*.whl")
    expected = {f"t5x_metrics/configs/{path.name}" for path in ROOT.glob("configs/*.*")}
    expected |= {str(path.relative_to(ROOT)) for path in ROOT.glob("t5x_metrics/**/*.py")}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert packed == expected | {"t5x_metrics/py.typed", "t5x_metrics/_src/reports/report.html"}


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
@pytest.mark.slow
def test_the_manuals_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(compile("\n".join(blocks), str(page), "exec"), {"__name__": __name__})


TUTORIAL = ROOT / "docs/tutorial.ipynb"


@pytest.mark.slow
@pytest.mark.online
def test_the_tutorial_runs_and_shows_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)  # To come back from the folder that it makes.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names = {"__name__": __name__}
    for cell in json.loads(TUTORIAL.read_text())["cells"]:
        if cell["cell_type"] == "code":
            assert not cell["outputs"]
            exec(compile("".join(cell["source"]), cell["id"], "exec"), names)
    assert names["paired"]["interval"][0] > 1
    assert "Where the runs disagree" in pathlib.Path("scores.html").read_text()
    assert "Das Haus ist wunderbar." in capsys.readouterr().out


def test_the_manuals_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md", TUTORIAL]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, (page.name, target, anchor)


def test_the_macros_that_the_manual_quotes_exist():
    configs = "".join(path.read_text() for path in ROOT.glob("configs/*.gin"))
    for page in PAGES:
        for macro in set(re.findall(r"--gin\.([A-Z_0-9]+)=", page.read_text())) - {"NAME"}:
            assert re.search(rf"%{macro}\b", configs), (page.name, macro)


def test_the_messages_that_the_manual_quotes_exist():
    source = "".join(path.read_text() for path in ROOT.glob("t5x_metrics/**/*.py"))
    tables = (ROOT / "docs/errors.md").read_text().partition("## It runs")[0]
    quoted = re.findall(r"^\| `(?:\.\.\. )?(.+?)` \|", tables, re.MULTILINE)
    assert len(quoted) > 10
    assert not [message for message in quoted if message not in source]
