"""Stop texts, top-k and top-p."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from t5x_metrics import models
from t5x_metrics._src.data.tokenizers import TokenizerJson
from t5x_metrics._src.models.checkpoints import open_vocabulary
from t5x_metrics._src.models.decoding import Decoding, Ending
from t5x_metrics._src.models.stopping import START, STOPPED, cut_at_stop, stop_table
from tests import logs, tiny_decoder, tiny_text
from tests.models import test_t5

BYTES = TokenizerJson(tiny_decoder.tokenizer_json().encode(), b'{"eos_token": "<|endoftext|>"}')
EOS, SIZE = BYTES.eos_id, tiny_decoder.VOCAB_SIZE


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "beams"), [([0], 1), ([0, 1], 1), ([0, 1], 2)])
def test_each_row_ends_at_its_own_stop_text(rows, beams):
    outputs = [BYTES.encode(text.ljust(24)) for text in ("red; more", "dark sea green; more")]
    script = jnp.array([outputs[row][:20] for row in rows])

    def next_logits(tokens, count, cache):
        return 30 * jax.nn.one_hot(script[:, count].repeat(beams), SIZE), cache

    ending = Ending(20, (EOS,), stop_table(BYTES, [";"], SIZE))
    decode = Decoding(beams, 1.0, 0.0, 0, None, None).run
    tokens, _ = jax.jit(lambda: decode(next_logits, (), ending, jnp.array(rows)))()
    expected = [["red", "dark sea green"][row] for row in rows]
    assert [BYTES.decode(row) for row in tokens] == [f"{text};" for text in expected]
    assert [cut_at_stop(BYTES.decode(row), [";"]) for row in tokens] == expected


def until_stopped(table, tokens):
    state = START
    for count, token in enumerate(tokens, 1):
        state = table[state, token]
        if state == STOPPED:
            return tokens[:count]
    return tokens


@pytest.mark.parametrize("kind", ["bytes", "sentence_piece"])
@pytest.mark.parametrize(
    ("stop", "always_seen"),
    [(["e"], True), ([" r"], True), (["re", "d r"], True), ([" re ", "e", "dd"], False)],
)
def test_ending_early_never_changes_the_cut_text(tmp_path, kind, stop, always_seen):
    vocabulary = BYTES
    if kind == "sentence_piece":
        (tmp_path / "spiece.model").write_bytes(tiny_text.sentence_piece_model())
        vocabulary = open_vocabulary(tmp_path)
    table = stop_table(vocabulary, stop, vocabulary.vocab_size)
    pieces = sorted(set(vocabulary.encode("red red e r d der rd the")))
    shortened = 0
    for tokens in np.random.default_rng(0).choice(pieces, (300, 10)).tolist():
        kept = until_stopped(table, tokens)
        assert cut_at_stop(vocabulary.decode(kept), stop) == cut_at_stop(
            vocabulary.decode(tokens), stop
        )
        shortened += len(kept) < len(tokens)
        if always_seen:
            assert not any(text in vocabulary.decode(kept[:-1]) for text in stop)
    assert shortened


def test_a_character_of_several_tokens_is_left_to_the_host():
    tokens = BYTES.encode("aè b。c")
    assert until_stopped(stop_table(BYTES, ["。", "é"], SIZE), tokens) == tokens
    assert cut_at_stop(BYTES.decode(tokens), ["。", "é"]) == "aè b"


class Letters:
    vocab_size, eos_id = 12, 1

    def encode(self, text):
        return [ord(letter) - ord("a") + 2 for letter in text]

    def decode(self, ids):
        ids = [*map(int, ids), 1]
        return "".join(chr(ord("a") + token - 2) for token in ids[: ids.index(1)])


@pytest.mark.slow
def test_t5_ends_at_a_stop_text():
    inputs = np.random.default_rng(0).integers(2, 12, (16, 6))
    batch = {"encoder_input_tokens": inputs, "decoder_input_tokens": np.zeros((16, 12), int)}

    def texts(stop):
        model = models.T5Model(test_t5.V1_1, Letters(), temperature=3.0, top_k=9, stop=stop)
        tokens = jax.jit(model.predict_batch)(test_t5.params_of(test_t5.V1_1), batch)
        return [Letters().decode(row) for row in tokens.tolist()]

    whole, stopped = texts([]), texts(["c"])
    assert stopped == ["".join(text.partition("c")[:2]) for text in whole] != whole


@pytest.mark.slow
def test_infer_samples_and_stops_alike_at_any_batch_size(command, tmp_path):
    folder = tiny_decoder.write_checkpoint(tmp_path / "model", "qwen3")
    (tmp_path / "prompts.txt").write_text("".join(f"the {'red ' * n}cat\n" for n in range(9)))

    def predictions(size, stop):
        output = tmp_path / f"{size}-{len(stop)}"
        settings = {"BATCH_SIZE": size, "STOP": stop, "TEMPERATURE": 1, "TOP_K": 50, "TOP_P": 0.9}
        command(
            *["infer", "--gin_file=infer.gin", f"--gin.CHECKPOINT_PATH={folder}"],
            *[f"--gin.INFER_FILE={tmp_path / 'prompts.txt'}", f"--gin.INFER_OUTPUT_DIR={output}"],
            *[f"--gin.{name}={value}" for name, value in settings.items()],
            "--gin.MAX_DECODE_LENGTH=20",
        )
        return [row["prediction"] for row in logs.read_jsonl(output / "prompts-predict.jsonl")]

    whole, stop = predictions(12, []), list("aeiouAEIOU")
    assert predictions(4, stop) == [cut_at_stop(text, stop) for text in whole] != whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [(2, None, [1, 3]), (None, 0.75, [0, 1, 3]), (3, 0.75, [1, 3]), (99, 1e-9, [1])],
)
def test_samples_come_from_the_likeliest_tokens_in_proportion(top_k, top_p, kept):
    probabilities = np.array([0.15, 0.4, 0.1, 0.3, 0.05])
    logits = np.tile(2 * np.log(probabilities), (4000, 1)).astype(np.float32)
    decode = Decoding(1, 1.0, 2.0, 0, top_k, top_p).run
    tokens, _ = jax.jit(
        lambda: decode(lambda *_: (jnp.asarray(logits), ()), (), Ending(1, ()), jnp.arange(4000))
    )()
    drawn, counts = np.unique(tokens, return_counts=True)
    assert drawn.tolist() == kept
    share = probabilities[1] / probabilities[kept].sum()
    assert scipy.stats.binomtest(counts[kept.index(1)], 4000, share).pvalue > 0.001


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 5}, "TEMPERATURE"),
        ({"top_k": -1, "temperature": 1.0}, "top_k"),
        ({"top_p": 0, "temperature": 1.0}, "top_p"),
        ({"stop": "\\n"}, "list of texts"),
        ({"stop": [""]}, "none of them empty"),
        ({"remat": "yes"}, "REMAT"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        models.T5Model(test_t5.V1_1, **settings)
    with pytest.raises(ValueError, match=message):
        models.DecoderModel(models.DecoderConfig(), **settings)
