"""A family is one definition and one entry in the table, and every command then takes it."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

from t5x_metrics import models
from t5x_metrics._src.models.families import FAMILIES, Family
from tests import logs, tiny_text


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int


class Bigram:
    """Each target token depends on the one before it."""

    output_vocabulary = None

    def __init__(self, config, **settings):
        self.config = config

    def get_initial_variables(self, rng, input_shapes, input_types):
        return {"params": {"table": jnp.zeros((self.config.vocab_size,) * 2)}}

    def score_batch(self, params, batch):
        logits = jax.nn.log_softmax(params["table"])
        picked = logits[batch["decoder_input_tokens"], batch["decoder_target_tokens"]]
        return (picked * batch["decoder_loss_weights"]).sum(axis=1)

    def loss_fn(self, params, batch, dropout_rng):
        return -self.score_batch(params, batch).sum(), {}


BIGRAM = Family(
    model=Bigram,
    read_config=lambda description: Config(description["size"]),
    write_config=lambda config: {"model_type": "bigram", "size": config.vocab_size},
    params_from_tensors=lambda tensors, config: {"table": tensors["weight"]},
    tensors_from_params=lambda params, config: {"weight": params["table"]},
)


@pytest.mark.slow
def test_a_new_family_is_fine_tuned_exported_and_evaluated(command, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "bigram", BIGRAM)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bigram", "size": 30}))
    safetensors.numpy.save_file({"weight": np.eye(30, dtype="f")}, tmp_path / "model.safetensors")
    (tmp_path / "spiece.model").write_bytes(tiny_text.sentence_piece_model())
    file = tiny_text.write_csv(tmp_path / "dev.csv", tiny_text.pairs(30))
    command(
        *["train", "--gin_file=finetune.gin", f"--gin.INITIAL_CHECKPOINT_PATH={tmp_path}"],
        *[f"--gin.TRAIN_FILE={file}", "--gin.TRAIN_STEPS=5", f"--gin.MODEL_DIR={tmp_path}/run"],
    )
    command("export", tmp_path / "run", "--output", tmp_path / "exported")
    command(
        *["eval", "--gin_file=eval.gin", f"--gin.CHECKPOINT_PATH={tmp_path}/exported"],
        *[f"--gin.EVAL_FILE={file}", "--gin.METRICS=['log_likelihood']"],
        f"--gin.EVAL_OUTPUT_DIR={tmp_path}/out",
    )
    table = models.load_variables(tmp_path / "run")["params"]["table"]
    assert 0.004 < abs(table - np.eye(30)).max() < 0.006  # Five steps of Adam from the checkpoint.
    for row in logs.read_jsonl(tmp_path / "out/inference_eval/dev-000000.jsonl"):
        tokens = row["input"]["targets"]
        expected = scipy.special.log_softmax(table, axis=1)[[0, *tokens[:-1]], tokens].sum()
        assert row["score"] == pytest.approx(expected, rel=1e-5)
