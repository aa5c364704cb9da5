"""`models.load`, beyond what it shares with `eval`."""

import jax
import numpy as np
import pytest
import tokenizers

from t5x_metrics import models
from t5x_metrics._src.data.tokenizers import TokenizerJson
from t5x_metrics._src.evaluation.loaded import LoadedModel, Loading
from t5x_metrics._src.models.text_format import PLAIN
from tests import tiny_decoder, toy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_decoder.write_checkpoint(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def loaded(folder):
    return models.load(folder, partitioner=toy.mesh(1))


def test_texts_of_other_lengths_compile_nothing(loaded, caplog):
    loaded.score(["a", "b"], ["c", "d"])
    with jax.log_compiles():
        loaded.score(["a longer input", "b"], ["a longer one", "d"])
    assert "Compiling jit" not in caplog.text
    with jax.log_compiles():
        loaded.score(["a" * 40, "b"], ["c", "d"])
    assert "Compiling jit" in caplog.text


def test_a_targets_first_space_is_not_doubled(loaded):
    plain, spaced = loaded.score(["the cat"] * 2, ["red", " red"])
    assert plain == spaced


@pytest.mark.parametrize(
    ("chat", "side", "given", "kept"),
    [(False, "end", "0123456789" * 9, "0123"), (True, "start", {"q": "0123456789" * 9}, "6789")],
    ids=["text", "chat"],
)
def test_a_cut_spares_the_input_template(tmp_path, chat, side, given, kept):
    prompt = f"Q: {kept}\nA:"
    if chat:
        prompt = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    encode = TokenizerJson(tiny_decoder.tokenizer_json().encode(), b"{}").encode
    context = len(encode(prompt + ("7" if chat else " 7"))) - 1
    folder = tiny_decoder.write_checkpoint(tmp_path, max_position_embeddings=context)
    options = {"input_template": "Q: {q}\nA:", "chat": chat, "cut_inputs": side}
    model = models.load(folder, partitioner=toy.mesh(1), **options)
    cut, short, other = model.score([given, kept, "5555"], ["7"] * 3)
    assert cut == pytest.approx(short, abs=1e-6)
    assert cut != pytest.approx(other, abs=1e-6)


def test_a_text_does_not_become_a_chat_because_another_input_is_one(loaded):
    with pytest.raises(ValueError, match="Some inputs are texts and some are turns"):
        loaded.predict(["a", [{"role": "user", "content": "b"}]])


def test_new_adapters_in_bfloat16_score_nearly_as_their_base(folder, loaded):
    other = models.load(folder, dtype="bfloat16", lora_rank=2, partitioner=toy.mesh(2))
    texts = ["the cat", ""], ["red", "a hat"]
    np.testing.assert_allclose(other.score(*texts), loaded.score(*texts), rtol=0.02)


def test_a_target_that_would_merge_with_its_input_is_still_scored():
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    vocabulary = TokenizerJson(pieces.to_str().encode(), b'{"eos_token": "ab"}')
    config = models.DecoderConfig(vocab_size=3, emb_dim=4, num_layers=1, mlp_dim=4)
    zeros = jax.tree.map(np.zeros_like, tiny_decoder.random_params(config))
    loading = Loading(None, {}, {"target_separator": ""}, PLAIN)
    model = models.DecoderModel(config)
    uniform = LoadedModel(model, {"params": zeros}, vocabulary, loading, toy.mesh(1))
    assert uniform.score(["a"], ["b"]) == pytest.approx([-np.log(3)])
