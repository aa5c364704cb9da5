"""Adapters in a model: their settings, what they compute, and merging them."""

import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t5x_metrics import models
from t5x_metrics._src.base.trees import by_name, key_name
from t5x_metrics._src.models import export
from t5x_metrics._src.models.blocks import dense
from t5x_metrics._src.models.decoder.hugging_face import read_config
from t5x_metrics._src.models.families import family_of
from tests import tiny_decoder, tiny_lora, tiny_text
from tests.tiny_lora import WITH_THE_HEAD

LLAMA, GPT2 = (read_config(tiny_decoder.description(family)) for family in ("llama", "gpt2"))


def build(config, **lora):
    cls = models.T5Model if isinstance(config, models.T5Config) else models.DecoderModel
    return cls(config, **lora)


def shapes_of(model):
    return nn.unbox(jax.eval_shape(model.get_initial_variables, jax.random.key(0)))["params"]


def random_params(model):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f"), shapes_of(model))


@pytest.mark.parametrize(
    ("config", "targets", "expected"),
    [
        (LLAMA, None, "down gate key out query up value"),
        (LLAMA, ["q_proj", "value"], "query value"),
        (LLAMA, "mlp.*", "down gate up"),
        (LLAMA, ["lm_head", "o_proj"], "logits_dense out"),
        (GPT2, ["c_proj"], "down out"),
        (GPT2, ["attn.c_proj"], "out"),
        (tiny_text.CONFIG, None, "key out query value wi_0 wi_1 wo"),
        (tiny_text.CONFIG, ["o", "lm_head"], "logits_dense out"),
    ],
)
def test_targets_have_our_names_or_pefts(config, targets, expected):
    model = build(config, lora_rank=2, lora_targets=targets)
    trained = [name for name in by_name(shapes_of(model)) if re.search(model.trainable, name)]
    assert {name.split("/")[-2] for name in trained} == set(expected.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rank": 0}, "`lora_rank` must be a whole number"),
        ({"lora_alpha": 4}, "LORA_ALPHA. has no effect without `lora_rank`"),
        ({"lora_rank": 2, "lora_alpha": 0}, "would learn nothing"),
        ({"lora_rank": 2, "lora_targets": []}, "must be a list of names"),
        ({"lora_rank": 2, "lora_targets": ["q_proj", "proj"]}, "'proj' in .* Use q_proj, k_proj"),
        ({"lora_rank": 2, "lora_targets": ["embed_tokens"]}, "names no matrix"),
        ({"lora_rank": 2, "lora_targets": ["0.mlp.up_proj"]}, "only some layers"),
        ({"lora_rank": 2, "lora_targets": ["*_proj"]}, "no regular expression"),
        ({"lora_rank": 2, "lora_base_dtype": "int8"}, "LORA_BASE_DTYPE"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        build(LLAMA, **settings)


def test_with_rank_4_alpha_12_and_factors_of_ones_each_weight_gains_12():
    def value(path, like):
        return np.full(like.shape, 1.0 if "lora_" in key_name(path) else 0.5, np.float32)

    model = build(LLAMA, lora_rank=4, lora_alpha=12)
    params = jax.tree.map_with_path(value, shapes_of(model))
    merged, _ = export.merged(params, model.config, family_of(model))
    for name, array in by_name(merged).items():
        assert (array == (12.5 if name.endswith("kernel") else 0.5)).all(), name
    first_layer = jax.tree.map(lambda x: x[0], params["layers"]["mlp"]["up"])
    assert (dense(first_layer, jnp.eye(16), lora=model.config.lora) == 12.5).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [LLAMA, dataclasses.replace(tiny_text.CONFIG, logits_via_embedding=True)]
)
def test_a_merged_model_scores_and_decodes_as_the_adapted_one_with_its_tied_head(config):
    model = build(config, lora_rank=2, lora_alpha=3, lora_targets=WITH_THE_HEAD)
    params = random_params(model)
    merged, untied = export.merged(params, model.config, family_of(model))
    assert config.logits_via_embedding
    assert not untied.logits_via_embedding
    (batch,) = tiny_lora.batches(1, width=3)
    batch["encoder_input_tokens"] = np.tile(batch["encoder_input_tokens"], 6)  # Few queries for it.
    batch["decoder_prompt_lengths"] = np.array([1, 2, 3, 2])

    def results(model, params):
        return model.score_batch(params, batch), model.predict_batch_with_aux(params, batch)

    tiny_lora.assert_same(
        jax.jit(results, static_argnums=0)(model, params),
        jax.jit(results, static_argnums=0)(build(untied), merged),
        atol=1e-4,
    )


@pytest.mark.parametrize("config", [LLAMA, tiny_text.CONFIG])
def test_a_model_without_adapters_does_not_pass_over_them(config):
    params = shapes_of(build(config, lora_rank=2))
    with pytest.raises(ValueError, match="have LoRA adapters, and the model has none"):
        jax.eval_shape(build(config).score_batch, params, *tiny_lora.batches(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["gemma3_text", pytest.param("tied_t5", marks=pytest.mark.thorough)]
)
def test_a_bfloat16_base_stays_so_and_gets_no_gradient_or_merged_weight(tmp_path, family):
    base = tiny_lora.write_base(tmp_path / "base", family, jnp.bfloat16)
    data = tiny_lora.batches(3, width=5)

    def trained(**settings):
        model = tiny_lora.model_of(base, lora_rank=3, lora_targets=WITH_THE_HEAD, **settings)
        trainer = tiny_lora.trainer_of(model)
        trainer.initialize(data[0], models.load_variables(base))
        for batch in data:
            trainer.step(batch)
        return trainer, by_name(trainer.train_state.params)

    (trainer, params), (_, widened) = trained(), trained(lora_base_dtype="float32")
    for name, array in params.items():
        assert array.dtype == (np.float32 if "lora_" in name else jnp.bfloat16)
        assert widened[name].dtype == np.float32
        np.testing.assert_allclose(np.asarray(array, "f"), widened[name], atol=1e-5)

    (program,) = trainer.compiled.programs.values()
    products = set(re.findall(r"= f32\[(\d+),(\d+)\]\S* dot\(", program.as_text()))
    vocab_size = str(trainer.model.config.vocab_size)
    assert products & {("3", "24"), ("24", "3")}  # The gradient of an MLP's factor.
    assert not products & {("16", "24"), ("24", "16"), ("16", vocab_size), (vocab_size, "16")}
