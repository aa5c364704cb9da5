"""What only a GPU can show. These skip unless JAX_PLATFORMS=cuda,cpu is set on one."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t5x_metrics as tm
from t5x_metrics import models
from tests import logs, processes, tiny_decoder, tiny_text, toy

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 256}
UNCACHED = {"JAX_ENABLE_COMPILATION_CACHE": "false"}  # Each process then tunes its own kernels.


def busy(w, batch, rng):
    """With no loop, since the host reads a loop's condition on a GPU."""
    matrix = jnp.eye(8192) + 0 * jax.lax.stop_gradient(w)
    for _ in range(8):
        matrix = jnp.matmul(matrix, matrix, precision="highest")
    return {"slow": tm.Sum(matrix.sum())}


def test_steps_and_summaries_do_not_wait():
    trainer = toy.sgd(toy.Scale(busy))
    toy.run(trainer, toy.batch_of(0))
    for _ in range(5):
        trainer.step(toy.batch_of(0))
    summary = trainer.summarize()
    assert not trainer.train_state.step.is_ready()
    assert summary.result()["slow"].value == 5 * 8192


def test_the_loop_runs_ahead_across_logging_windows(tmp_path):
    read_at = {}

    def batches():
        for step in itertools.count(1):
            read_at[step] = time.perf_counter()
            yield toy.batch_of(0)

    tm.train(toy.sgd(toy.Scale(busy)), batches(), 12, model_dir=tmp_path, stats_period=2)
    window = logs.rows(tmp_path)[-1]["timing/seconds"]
    assert read_at[12] - read_at[8] < window / 2  # A host that waited would take two windows.


@pytest.fixture
def job(tmp_path):
    base = tiny_decoder.write_checkpoint(tmp_path / "base", "llama", **WIDE)
    return base, tiny_text.write_csv(tmp_path / "dev.csv", tiny_text.pairs(200))


def test_a_deterministic_resume_gives_the_same_bits(job, tmp_path):
    base, file = job

    def training(run, steps):
        flags = [f"--gin.INITIAL_CHECKPOINT_PATH={base}", f"--gin.TRAIN_FILE={file}"]
        flags += [f"--gin.MODEL_DIR={tmp_path / run}", f"--gin.TRAIN_STEPS={steps}"]
        return [*processes.COMMAND, "train", "--gin_file=finetune.gin", "--deterministic", *flags]

    with processes.started(training("unbroken", 20), env=UNCACHED) as unbroken:
        for steps in (10, 20):
            processes.run(training("resumed", steps), env=UNCACHED)
        processes.finish(unbroken)
    ours, theirs = (models.load_variables(tmp_path / run) for run in ("resumed", "unbroken"))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_float32_products_give_the_scores_of_a_cpu(job, tmp_path):
    base, file = job

    def scores(name, *flags, platform="cuda"):
        command = [*processes.COMMAND, "eval", "--gin_file=eval.gin", f"--gin.EVAL_FILE={file}"]
        command += [f"--gin.CHECKPOINT_PATH={base}", "--gin.METRICS=['log_likelihood']", *flags]
        defaults = {"JAX_PLATFORMS": platform, "JAX_DEFAULT_MATMUL_PRECISION": "default"}
        processes.run([*command, f"--gin.EVAL_OUTPUT_DIR={tmp_path / name}"], env=defaults)
        rows = logs.read_jsonl(tmp_path / name / "inference_eval/dev-000000.jsonl")
        return [row["score"] for row in rows]

    on_cpu = pytest.approx(scores("cpu", platform="cpu"), rel=1e-5)
    assert scores("float32", "--gin.FLOAT32_PRODUCTS=True") == on_cpu
    assert scores("default") != on_cpu
