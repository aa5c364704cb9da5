"""These need transformers and torch, which the `peers` extra brings."""

import jax
import numpy as np
import pytest

import t5x_metrics as tm
from t5x_metrics import models
from t5x_metrics._src.models.checkpoints import description_files, open_vocabulary
from t5x_metrics._src.runs.folder import including
from tests.peers import import_peer

transformers, torch = import_peer("transformers"), import_peer("torch")
pytestmark = pytest.mark.online
SMALL = "google-t5/t5-small"
TEXTS = [
    "translate English to German: The committee could not agree on a date for the vote.",
    "translate English to German: Prices rose, although nobody had expected them to.",
    "translate English to French: She left the keys on the kitchen table again.",
    "translate English to Romanian: How far is it to the next petrol station?",
    "summarize: The river burst its banks on Monday after a week of rain. Forty homes were "
    "flooded, and the bridge will stay closed until engineers have inspected it.",
    "sst2 sentence: a dull film with one good joke",
]


@pytest.mark.parametrize(("beams", "penalty"), [(4, 1.0), (4, 0.0), (2, 0.6), (3, 2.0)])
def test_beam_search(beams, penalty):
    inputs = transformers.AutoTokenizer.from_pretrained(SMALL)(TEXTS, padding=True)["input_ids"]
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(SMALL).generate(
        torch.tensor(inputs),
        attention_mask=torch.tensor(inputs) != 0,
        num_beams=beams,
        length_penalty=penalty,
        early_stopping="never",
        max_new_tokens=40,
    )
    model = models.T5Model(models.load_config(SMALL), beam_size=beams, length_penalty=penalty)
    batch = {"encoder_input_tokens": np.array(inputs), "decoder_input_tokens": np.zeros((6, 40))}
    ours = jax.jit(model.predict_batch)(models.load_variables(SMALL)["params"], batch)

    def until_eos(row):
        return row[: [*row, 1].index(1)]

    assert list(map(until_eos, ours.tolist())) == list(map(until_eos, theirs[:, 1:].tolist()))


@pytest.mark.parametrize("name", [SMALL, "google/flan-t5-small"])
def test_a_fine_tuned_export_scores_the_same(name, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = np.array(tokenizer(TEXTS[:4], padding=True)["input_ids"])
    targets = tokens[::-1].copy()
    batch = {
        "encoder_input_tokens": tokens,
        "decoder_input_tokens": np.pad(targets, [(0, 0), (1, 0)])[:, :-1],
        "decoder_target_tokens": targets,
    }
    model = models.T5Model(models.load_config(name))
    with including(description_files(model, open_vocabulary(name))):
        run = tm.train(
            tm.Trainer(model, learning_rate=1e-3),
            [batch],
            1,
            model_dir=tmp_path / "run",
            initial_variables=models.load_variables(name),
            writers=[],
        )
    models.export(tmp_path / "run", tmp_path / "out")

    texts = [*TEXTS, "The <extra_id_0> walks in <extra_id_1> park"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(texts) == tokenizer(texts)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    labels = torch.tensor(targets)
    logits = theirs(torch.tensor(tokens), torch.tensor(tokens != 0), labels=labels).logits
    scores = (logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0] * (labels != 0)).sum(-1)
    ours = jax.jit(model.score_batch)(run.train_state.params, batch)
    np.testing.assert_allclose(ours, scores.detach().numpy(), rtol=0, atol=2e-3)


@pytest.mark.parametrize("saved_by_transformers", [False, True])
def test_the_ids_and_texts_are_transformers(tmp_path, saved_by_transformers):
    theirs = transformers.AutoTokenizer.from_pretrained(SMALL)
    texts = [*TEXTS, "answer:<extra_id_0>", "The <extra_id_0> walks <extra_id_1>park", "Größe 5 m²"]
    if saved_by_transformers:  # As a tokenizer.json alone.
        theirs.add_tokens(["{", "}"])
        texts.append('{"size": 2}')
        theirs.save_pretrained(tmp_path)
        assert not (tmp_path / "spiece.model").exists()
    ours = open_vocabulary(tmp_path if saved_by_transformers else SMALL)
    assert [[*ids, ours.eos_id] for ids in ours.encode_batch(texts)] == theirs(texts)["input_ids"]
    assert [ours.decode(ids) for ids in theirs(TEXTS)["input_ids"]] == TEXTS
