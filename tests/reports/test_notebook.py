"""What a real Jupyter kernel shows, with no widgets and no set-up."""

import re

import pytest
from jupyter_client.manager import KernelManager

from tests.processes import ROOT
from tests.reports.folders import evaluated, rows_of

pytestmark = pytest.mark.slow

PROGRESS = """
import logging, time
from t5x_metrics._src.base.console import notes_unless_configured, progress

with notes_unless_configured():
    with progress("over at once", None) as update:
        update(1)
    logging.getLogger("t5x_metrics.any").info("Compiling.")
    with progress("<b>training", 4) as update:
        time.sleep(0.3)  # Longer than between two drawings.
        update(3, "loss 2.5")
        with progress("evaluating", 9):
            pass
"""


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """Returns the contents of a cell's messages of some kinds."""
    connection = tmp_path_factory.mktemp("kernel") / "kernel.json"
    kernel = KernelManager(transport="ipc", connection_file=str(connection))
    kernel.start_kernel(cwd=ROOT)
    client = kernel.blocking_client()

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return lambda *kinds: [each["content"] for each in messages if each["msg_type"] in kinds]

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_bars_share_one_output_and_leave_only_the_notes(run_cell):
    sent = run_cell(PROGRESS)
    assert {each["name"] for each in sent("stream")} == {"stdout"}
    assert "".join(each["text"] for each in sent("stream")) == "Compiling.\n"
    assert len(sent("display_data")) == 1
    drawings = [each["data"] for each in sent("display_data", "update_display_data")]
    first, moved, nested, last = (each["text/plain"] for each in drawings)
    assert re.search("<b>training.*0/4", first)
    assert re.search("3/4.*loss 2.5", moved)
    assert re.search("3/4.*\nevaluating.*0/9", nested)
    assert last == drawings[-1]["text/html"] == ""
    assert "&lt;b&gt;training" in drawings[0]["text/html"]


@pytest.mark.parametrize("value", ["Results.open(a)", "reports.compare(a, a)"])
def test_a_cells_value_is_a_table(run_cell, tmp_path, value):
    code = "from t5x_metrics import Results, reports\n"
    code += f"a = {str(evaluated(tmp_path, rows_of(30)))!r}\n{value}"
    (shown,) = run_cell(code)("execute_result")
    assert re.search(r"answer accuracy +75", shown["data"]["text/plain"])
    assert re.search(r"answer accuracy</td><td[^>]*>75</td>", shown["data"]["text/html"])


JOBS = """
import t5x_metrics as tm

model = "tests/fixtures/tiny-llama"
text = dict(input_template="{text}", target_template="{shop}")
task = tm.TextTask("tests/fixtures/errands-dev.csv", **text)
settings = dict(batch_size=4, max_decode_length=8)
"""


@pytest.mark.parametrize(
    ("call", "bar", "note"),
    [
        ("tm.evaluate(model, task, **settings)", "predicting", "Loading"),
        ("tm.finetune(model, task, {folder!r}, train_steps=2, **settings)", "training", "step 2"),
    ],
    ids=["evaluate", "finetune"],
)
def test_a_job_shows_a_bar_and_its_notes(run_cell, tmp_path, call, bar, note):
    sent = run_cell(JOBS + call.format(folder=str(tmp_path)))
    assert [each["text"] for each in sent("stream") if each["name"] == "stderr"] == []
    assert note in "".join(each["text"] for each in sent("stream"))
    drawings = [each["data"]["text/plain"] for each in sent("display_data", "update_display_data")]
    assert any(re.search(rf"{bar}.*0/\d", drawing) for drawing in drawings), drawings
    assert drawings[-1] == ""
