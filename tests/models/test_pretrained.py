import json
import pathlib
import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from t5x_metrics import models
from tests import tiny_text

NAME = "google-t5/t5-small"


@pytest.mark.online
def test_a_sharded_bfloat16_folder_loads_like_the_hub_model(tmp_path):
    shutil.copy(huggingface_hub.hf_hub_download(NAME, "config.json"), tmp_path)
    tensors = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(NAME, "model.safetensors")
    )
    files = {name: f"{name.split('.')[0]}.safetensors" for name in tensors}
    for file in set(files.values()):
        shard = {name: x.astype(jnp.bfloat16) for name, x in tensors.items() if files[name] == file}
        safetensors.numpy.save_file(shard, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def assert_rounded(local, hub):
        np.testing.assert_array_equal(
            local.astype(np.float32), hub.astype(jnp.bfloat16).astype(np.float32)
        )

    jax.tree.map(assert_rounded, models.load_variables(tmp_path), models.load_variables(NAME))
    (tmp_path / "encoder.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="damaged or incomplete"):
        models.load_variables(tmp_path)


@pytest.mark.parametrize(
    ("file", "name"), [("t5_1_0_small.gin", NAME), ("t5_1_1_small.gin", "google/flan-t5-small")]
)
@pytest.mark.online
def test_the_shipped_sizes_are_the_published_ones(file, name):
    text = (pathlib.Path(__file__).parents[2] / "configs" / file).read_text()
    arguments = ",".join(text.split("models.T5Config:\n")[1].splitlines())
    assert eval(f"models.T5Config({arguments})") == models.load_config(name)


@pytest.mark.parametrize(
    "saved", [{"model_type": "t5", "scale_decoder_outputs": False}, {"model_type": "mt5"}]
)
def test_a_config_saved_by_transformers_5_keeps_its_own_head(tmp_path, saved):
    (tmp_path / "config.json").write_text(json.dumps(saved | {"tie_word_embeddings": True}))
    assert not models.load_config(tmp_path).logits_via_embedding


def test_a_head_that_the_config_would_drop_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    tensors = {"shared.weight": np.ones(2), "lm_head.weight": np.zeros(2)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="head of its own"):
        models.load_variables(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [(None, "no config.json"), ("bert", "'bert' model"), ("t5", "lacks model.safetensors")],
)
def test_a_folder_that_is_no_t5(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": config}))
    with pytest.raises(ValueError, match=message):
        models.load_variables(tmp_path)


@pytest.mark.parametrize(
    "keys",
    [{"decoder_start_token_id": 5}, {"quantization_config": {"bits": 4}}, {"dense_act_fn": "mish"}],
)
def test_a_key_that_would_not_be_obeyed_is_refused_by_name(tmp_path, keys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5", **keys}))
    with pytest.raises(ValueError, match=next(iter(keys))):
        models.load_config(tmp_path)


@pytest.mark.slow
def test_tensors_that_the_config_leaves_out_are_refused(tmp_path):
    folder = tiny_text.write_checkpoint(tmp_path / "model")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["encoder.block.1.layer.0.layer_norm.weight"] = np.ones(16)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"does not call for, such as encoder\.block\.1"):
        models.load_variables(folder)
