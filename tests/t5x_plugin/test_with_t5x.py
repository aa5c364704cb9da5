"""Whole runs of T5X itself, at commit cc342d4. docs/t5x.md says what they need."""

import gzip
import importlib.util
import os
import pathlib
import re
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from tensorboard.util import tensor_util

from t5x_metrics import models
from tests import logs, processes
from tests.cli.test_commands import assert_same_parameters
from tests.optional import HAS_T5X
from tests.processes import COMMAND

T5X = importlib.util.find_spec("t5x")
pytestmark = [pytest.mark.thorough, pytest.mark.skipif(not HAS_T5X, reason="T5X is not installed")]
HERE = "--gin_file=tests/t5x_plugin"
PLUGIN = "--gin_file=t5x_metrics/configs/t5x_plugin.gin"


def t5x_train(folder, *flags, **options):
    script = pathlib.Path(T5X.origin).with_name("train.py")
    arguments = [sys.executable, script, f"{HERE}/run.gin", f"--gin.MODEL_DIR='{folder}'", *flags]
    path = os.pathsep.join([str(processes.ROOT), os.environ.get("PYTHONPATH", "")])
    return processes.run(arguments, env={"PYTHONPATH": path}, **options)


def our_train(folder, *flags, **options):
    files = ["--gin_file=train.gin", f"{HERE}/model.gin"]
    settings = [f"--gin.MODEL_DIR={folder}", "--gin.STATS_PERIOD=2", "--gin.LEARNING_RATE=0.01"]
    return processes.run([*COMMAND, "train", *files, *settings, *flags], **options)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    t5x_train(folder, "--gin.DROPOUT_RATE=0.0")
    return folder


def test_the_plugin_changes_no_parameter_and_no_tag_that_was_right(stock, tmp_path):
    t5x_train(tmp_path, PLUGIN)
    assert_same_parameters(tmp_path, stock, atol=1e-6)
    for collection in ("train", "training_eval/copy"):
        theirs, ours = logs.events(stock / collection), logs.rows(tmp_path, collection)
        tags = set(theirs.Tags()["tensors"]) - {"config"}
        assert len(tags) > 15
        assert tags <= set(logs.events(tmp_path / collection).Tags()["scalars"])
        for tag in tags:
            if not tag.startswith("timing/") or tag == "timing/seqs":
                expected = {
                    e.step: tensor_util.make_ndarray(e.tensor_proto).item()
                    for e in theirs.Tensors(tag)
                }
                actual = {row["step"]: row[tag] for row in ours if tag in row}
                assert actual == pytest.approx(expected, rel=1e-5), tag


def test_microbatches_inside_t5x(tmp_path):
    flags = [f"{HERE}/instrumented.gin", PLUGIN, "--gin.train.infer_eval_dataset_cfg=None"]
    t5x_train(tmp_path / "1", *flags)
    split = ["--gin.trainer.Trainer.num_microbatches=4", "--gin.PjitPartitioner.num_partitions=2"]
    t5x_train(tmp_path / "4", *flags, *split, "--gin.train.stats_period=3", devices=2)
    assert_same_parameters(tmp_path / "4", tmp_path / "1", atol=1e-5)
    row = logs.rows(tmp_path / "4")[-1]
    assert (row["step"], row["rows"], row["seen"]) == (6, 16, 6 * 16)
    assert row["rows_per_second"] * row["timing/seconds"] == pytest.approx(3 * 16)
    assert row["many"] == 2.5  # Its count is 12 * 2^28.
    assert row["loss"] == pytest.approx(row["loss_per_nonpadding_target_token"], rel=0.01)
    keys = [
        jax.random.fold_in(jax.random.split(jax.random.PRNGKey(0))[1], step) for step in (3, 4, 5)
    ]
    draws = [jax.random.uniform(part) for key in keys for part in jax.random.split(key, 4)]
    assert row["draws"] == pytest.approx(np.std(draws), rel=1e-5)
    evaluated = [logs.rows(tmp_path / run, "training_eval/copy")[-1] for run in "14"]
    assert evaluated[1]["rows"] == 16
    assert evaluated[1]["loss"] == pytest.approx(evaluated[0]["loss"], rel=1e-5)


def test_our_hooks_in_t5xs_actions(tmp_path):
    printed = t5x_train(tmp_path, f"{HERE}/hooks.gin", PLUGIN)
    rows = [row for row in logs.rows(tmp_path) if "loss" in row]
    assert [row["non_finite/count"] for row in rows] == [0, 1, 0, 0, 0, 0]  # Stopped at step 12.
    assert "Step 3 was not finite" in printed
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(models.load_variables(tmp_path)))
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    text = gzip.decompress(trace.read_bytes()).decode()
    assert [step for step in range(8) if f'"step_num":"{step}"' in text] == [2, 3]


@pytest.mark.parametrize("orbax", [True, False], ids=["orbax", "legacy"])
def test_t5xs_checkpoint_scores_the_same_in_our_t5(stock, tmp_path, orbax):
    run = stock if orbax else tmp_path / "run"
    if not orbax:
        t5x_train(run, "--gin.train.use_orbax=False")
    flags = [
        "eval",
        "--gin_file=eval.gin",
        f"--gin.CHECKPOINT_PATH={run}",
        f"--gin.EVAL_OUTPUT_DIR={tmp_path}/ours",
    ]
    flags += ["--gin.MIXTURE_OR_TASK_NAME=copy", "--gin.MIXTURE_OR_TASK_MODULE=tests.tiny_tasks"]
    without_t5x = "import sys; sys.modules['t5x'] = None; import t5x_metrics.cli as c"
    processes.run([sys.executable, "-c", f"{without_t5x}; sys.exit(c.main({flags}))"])
    ours, theirs = (
        [row["score"] for row in logs.read_jsonl(folder / "inference_eval/copy-000006.jsonl")]
        for folder in (tmp_path / "ours", run)
    )
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_t5xs_model_continues_its_checkpoint_in_our_trainer(stock, tmp_path):
    flags = [f"--gin.INITIAL_CHECKPOINT_PATH={stock}", "--gin.train.eval_at_start=True"]
    our_train(tmp_path, *flags, "--gin.NUM_PARTITIONS=2", devices=4)
    (theirs,) = logs.read_jsonl(stock / "inference_eval/copy-metrics.jsonl")
    before, after = logs.read_jsonl(tmp_path / "inference_eval/copy-metrics.jsonl")
    counts = {"examples/evaluated": 7, "examples/available": 7, "cut_predictions": 0}
    assert before == pytest.approx(theirs | {"step": 0} | counts, rel=1e-5)
    assert after["mean_score"] > before["mean_score"]
    stored = ocp.PyTreeCheckpointer().metadata(tmp_path / "checkpoints/6/state").item_metadata.tree
    assert stored["params"]["token_embedder"]["embedding"].storage.write_shape[0] <= 130


@pytest.mark.parametrize("model", ["instrumented", "decoder_only"])
def test_a_t5x_model_that_normalises_its_loss_is_corrected_in_our_trainer(tmp_path, model):
    skips = ["--gin.EVAL_SPLIT=None"] * (model == "instrumented")
    for count in (1, 4):
        our_train(
            tmp_path / str(count), f"{HERE}/{model}.gin", f"--gin.NUM_MICROBATCHES={count}", *skips
        )
    one, four = ([row["loss"] for row in logs.rows(tmp_path / run)] for run in "14")
    assert four == pytest.approx(one, rel=1e-5)
    assert one[-1] < one[0] < 8  # Per token, not a sum.
    if model == "instrumented":
        assert models.load_variables(tmp_path / "4")["seen"]["rows"] == 6 * 16
    else:
        rows = logs.read_jsonl(tmp_path / "4/inference_eval/copy-000006.jsonl")
        assert [{"prediction", "score"} <= set(row) for row in rows] == [True] * 7


def test_t5xs_own_metrics_test_passes_on_our_module():
    script = (
        "import runpy, sys, t5x, t5x_metrics.metrics as ours\n"
        "theirs = vars(t5x.metrics).items()\n"
        "names = {n for n, v in theirs if getattr(v, '__module__', '') == 't5x.metrics'}\n"
        "assert names - set(ours.__all__) == {'_check_param'}\n"
        "sys.modules['t5x.metrics'] = t5x.metrics = ours\n"
        "runpy.run_module('t5x.metrics_test', run_name='__main__', alter_sys=True)"
    )
    assert re.search(r"Ran 11 tests.*OK", processes.run([sys.executable, "-c", script]), re.DOTALL)
