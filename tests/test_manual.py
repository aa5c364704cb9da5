"""The manual's examples run, and what it quotes exists."""

import json
import pathlib
import re
import shlex
import tempfile

import gin
import pytest

from t5x_metrics._src.cli import configured, flags
from tests import logs
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
@pytest.mark.slow
def test_the_manuals_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": __name__})


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(*shell_blocks):
    """The arguments of each call of ours."""
    lines = "".join(shell_blocks).replace("\\\n", " ").splitlines()
    calls = [shlex.split(line.removesuffix("&"), comments=True) for line in lines]
    return [call[call.index("t5x-metrics") + 1 :] for call in calls if "t5x-metrics" in call]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(*blocks(p, "sh"))], ids=lambda p: p.name
)
def test_the_manuals_commands_pass_the_checks_of_a_start(page, monkeypatch, caplog):
    monkeypatch.chdir(ROOT)
    for arguments in commands(*blocks(page, "sh")):
        parsed = flags.parse(arguments)
        needs_the_readers_code = any("my_" in argument for argument in arguments)
        if hasattr(parsed, "gin_file") and not needs_the_readers_code:
            try:
                configured._configure(parsed, configured._bindings(parsed))
            finally:
                gin.clear_config()
                gin.config._IMPORTS.clear()
    assert "nothing in this config uses it" not in caplog.text


@pytest.mark.slow
def test_the_guide_to_results_runs(command, tmp_path, monkeypatch):
    page = ROOT / "docs/results.md"
    monkeypatch.chdir(tmp_path)
    pathlib.Path("answers.csv").write_text(blocks(page, "text")[0])
    *_, comparison, _ = (command(*arguments) for arguments in commands(blocks(page, "sh")[0]))
    assert re.search(r"accuracy .*50.* 100", comparison)
    assert "Where the runs disagree" in pathlib.Path("report.html").read_text()


@pytest.mark.slow
def test_the_guide_to_fine_tuning_runs_on_a_tiny_model(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in {"train.csv": "errands.csv", "test.csv": "errands-dev.csv"}.items():
        text = (ROOT / "tests/fixtures" / source).read_text()
        pathlib.Path(name).write_text(text.replace("text,shop", "text,category"))
    pathlib.Path("questions.txt").write_text("buy two buns\na fern\n")
    guide = "".join(blocks(ROOT / "docs/finetuning.md", "sh"))
    guide = guide.replace("google-t5/t5-small", shlex.quote(str(ROOT / "tests/fixtures/tiny-t5")))
    guide = guide.replace("TRAIN_STEPS=300", "TRAIN_STEPS=101")
    for arguments in commands(guide):
        command(*arguments)
    assert len(logs.read_jsonl(tmp_path / "runs/answers/questions-predict.jsonl")) == 2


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
