"""Tiny T5s and decoders with adapters, and batches for either."""

import dataclasses
import json

import jax
import numpy as np
import optax
import safetensors.numpy

import t5x_metrics as tm
from t5x_metrics import models
from t5x_metrics._src.base.trees import by_name
from t5x_metrics._src.models.families import T5_FAMILY
from tests import tiny_decoder, tiny_text
from tests.models.test_t5 import params_of

LEARNING_RATE = 3e-3
WITH_THE_HEAD = ["all-linear", "lm_head"]


def write_base(folder, family="llama", dtype=np.float32):
    """`tied_t5` is like T5 1.0, and `t5` like 1.1."""
    if family.endswith("t5"):
        config = tiny_text.CONFIG
        if family == "tied_t5":
            config = dataclasses.replace(
                config, logits_via_embedding=True, mlp_activations=("relu",)
            )
        tiny_text.write_checkpoint(folder)
        (folder / "config.json").write_text(json.dumps(T5_FAMILY.write_config(config)))
        tensors = T5_FAMILY.tensors_from_params(params_of(config), config)
    else:
        tiny_decoder.write_checkpoint(folder, family)
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {name: np.asarray(x, dtype) for name, x in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def model_of(checkpoint, **lora):
    config = models.load_config(checkpoint)
    cls = models.T5Model if isinstance(config, models.T5Config) else models.DecoderModel
    return cls(config, dropout_rate=0.0, **lora)


def batches(count, rows=4, width=7, vocab_size=30):
    """The rows' targets have different lengths."""
    rng = np.random.default_rng(0)
    made = []
    for _ in range(count):
        inputs, targets = rng.integers(2, vocab_size, (2, rows, width), np.int32)
        weights = np.arange(width) < rng.integers(2, width + 1, (rows, 1))
        batch = {
            "encoder_input_tokens": inputs,
            "decoder_input_tokens": np.pad(targets, [(0, 0), (1, 0)])[:, :-1],
            "decoder_target_tokens": targets,
            "decoder_loss_weights": weights.astype(np.int32),
        }
        made.append(batch)
    return made


def trainer_of(model, **options):
    options.setdefault("partitioner", tm.Partitioner(devices=jax.devices()[:1]))
    options.setdefault("learning_rate", LEARNING_RATE)
    return tm.Trainer(model, optimizer=optax.adam, **options)


def train(model, run, initial, steps, data=None, trainer=None, **options):
    return tm.train(
        trainer or trainer_of(model),
        data or batches(steps),
        steps,
        model_dir=run,
        initial_variables=initial,
        stats_period=1,
        writers=[tm.JsonlWriter],
        **options,
    )


def assert_same(a, b, **tolerance):
    a, b = by_name(a), by_name(b)
    assert a.keys() == b.keys()
    for name in a:
        assert a[name].dtype == b[name].dtype, name
        ours, theirs = (np.asarray(x[name], np.float32) for x in (a, b))
        np.testing.assert_allclose(ours, theirs, **{"rtol": 0} | tolerance, err_msg=name)
