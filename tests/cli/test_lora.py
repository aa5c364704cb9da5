"""Only the first command of a LoRA run needs its macros."""

import json

import jax.numpy as jnp
import pytest

from t5x_metrics import models
from tests import logs, tiny_lora, tiny_text

pytestmark = pytest.mark.slow
LORA = ["--gin.LORA_RANK=2", "--gin.LORA_ALPHA=8", "--gin.LORA_TARGETS=['value', 'lm_head']"]


@pytest.mark.parametrize("family", ["llama", pytest.param("tied_t5", marks=pytest.mark.thorough)])
def test_every_command_takes_a_lora_run(command, tmp_path, family):
    base = tiny_lora.write_base(tmp_path / "base", family, jnp.bfloat16)
    file, run = tiny_text.write_csv(tmp_path / "dev.csv", tiny_text.pairs(8)), tmp_path / "run"

    def finetune(start, folder, steps, *flags):
        return command(
            *["train", "--gin_file=finetune.gin", f"--gin.INITIAL_CHECKPOINT_PATH={start}"],
            *[f"--gin.TRAIN_FILE={file}", f"--gin.TRAIN_STEPS={steps}", "--gin.BATCH_SIZE=4"],
            *[f"--gin.MODEL_DIR={folder}", "--gin.LEARNING_RATE=0.02", *flags],
        )

    def scores(checkpoint):
        command(
            *["eval", "--gin_file=eval.gin", f"--gin.CHECKPOINT_PATH={checkpoint}"],
            *[f"--gin.EVAL_FILE={file}", "--gin.METRICS=['log_likelihood']"],
            f"--gin.EVAL_OUTPUT_DIR={checkpoint}-scores",
        )
        (rows,) = tmp_path.glob(f"{checkpoint.name}-scores/inference_eval/dev-0*.jsonl")
        return [row["score"] for row in logs.read_jsonl(rows)]

    finetune(base, run, 2, *LORA)
    assert "Resuming from step 2" in finetune(base, run, 4)
    finetune(run, tmp_path / "further", 1)
    assert models.load_config(tmp_path / "further").lora == models.load_config(run).lora
    assert (tmp_path / "further/model/base.txt").read_text() == f"{base}\n"

    command("export", run, "--output", tmp_path / "merged")
    assert scores(run) == pytest.approx(scores(tmp_path / "merged"), abs=1e-3)
    command("export", run, "--adapter", "--output", tmp_path / "adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"]) == (2, 8)
    command(
        *["infer", "--gin_file=infer.gin", f"--gin.CHECKPOINT_PATH={run}"],
        *[f"--gin.INFER_FILE={file}", f"--gin.INFER_OUTPUT_DIR={tmp_path}/inferred"],
        "--gin.MAX_DECODE_LENGTH=3",
    )
    assert len(logs.read_jsonl(tmp_path / "inferred/dev-predict.jsonl")) == 8
