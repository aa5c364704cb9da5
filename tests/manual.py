"""Runs the programs on a page of the manual, today's or a release's."""

import pathlib
import re
import shlex

import gin

from t5x_metrics._src.cli import configured, flags
from tests import logs
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(*shell_blocks):
    """The arguments of each call of ours."""
    lines = "".join(shell_blocks).replace("\\\n", " ").splitlines()
    calls = [shlex.split(line.removesuffix("&"), comments=True) for line in lines]
    return [call[call.index("t5x-metrics") + 1 :] for call in calls if "t5x-metrics" in call]


def run_python(page):
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": __name__})


def check_start(arguments):
    """Passes a command through the parser, and gin's checks unless it names the reader's code."""
    parsed = flags.parse(arguments)
    if hasattr(parsed, "gin_file") and not any("my_" in argument for argument in arguments):
        try:
            configured._configure(parsed, configured._bindings(parsed))
        finally:
            gin.clear_config()
            gin.config._IMPORTS.clear()


def follow_the_guide_to_results(page, command):
    pathlib.Path("answers.csv").write_text(blocks(page, "text")[0])
    *_, comparison, _ = (command(*arguments) for arguments in commands(blocks(page, "sh")[0]))
    assert re.search(r"accuracy .*50.* 100", comparison)
    assert "Where the runs disagree" in pathlib.Path("report.html").read_text()


def follow_the_guide_to_fine_tuning(page, command):
    """On a tiny model."""
    for name, source in {"train.csv": "errands.csv", "test.csv": "errands-dev.csv"}.items():
        text = (ROOT / "tests/fixtures" / source).read_text()
        pathlib.Path(name).write_text(text.replace("text,shop", "text,category"))
    pathlib.Path("questions.txt").write_text("buy two buns\na fern\n")
    guide = "".join(blocks(page, "sh"))
    guide = guide.replace("google-t5/t5-small", shlex.quote(str(ROOT / "tests/fixtures/tiny-t5")))
    guide = guide.replace("TRAIN_STEPS=300", "TRAIN_STEPS=101")
    for arguments in commands(guide):
        command(*arguments)
    assert len(logs.read_jsonl(pathlib.Path("runs/answers/questions-predict.jsonl"))) == 2
