"""Each metric against its standard library, on the examples and on a resample of them."""

import math
import tracemalloc

import jiwer
import numpy as np
import pytest
import sacrebleu
import scipy.stats
from rouge_score import rouge_scorer
from sklearn import metrics as sklearn

from benchmarks import made_up
from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring import words as own_rouge
from tests.text.rows import rows_of


def value(name, targets, predictions):
    return table.find(name).measure(rows_of(targets, predictions))(np.ones(len(targets)))


def rouge(kind):
    score = rouge_scorer.RougeScorer([kind]).score
    return lambda t, p: np.mean([score(*pair)[kind].fmeasure for pair in zip(t, p, strict=True)])


def f1(t, p, labels=None):
    return sklearn.f1_score(t, p, labels=labels or sorted(set(t)), average="macro")


REFERENCES = {
    "accuracy": ("labels", sklearn.accuracy_score),
    "f1": ("labels", f1),
    "f1/label 1": ("labels", lambda t, p: f1(t, p, ["label 1"])),
    "matthews": ("labels", sklearn.matthews_corrcoef),
    "pearson": ("numbers", lambda *texts: scipy.stats.pearsonr(*np.float64(texts))[0]),
    "spearman": ("numbers", lambda *texts: scipy.stats.spearmanr(*np.float64(texts))[0]),
    "bleu": ("sentences", lambda t, p: sacrebleu.corpus_bleu(p, [t], tokenize="intl").score / 100),
    "chrf": ("sentences", lambda t, p: sacrebleu.corpus_chrf(p, [t]).score / 100),
    **{kind: ("sentences", rouge(kind)) for kind in ("rouge1", "rouge2", "rougeL", "rougeLsum")},
    "wer": ("sentences", jiwer.wer),
    "cer": ("sentences", jiwer.cer),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_equals_the_library_on_the_examples_and_on_a_resample(name):
    rng, (kind, reference) = np.random.default_rng(0), REFERENCES[name]
    targets, predictions, _ = getattr(made_up, kind)(rng, 60)
    if kind != "numbers":  # Empty texts, no valid labels, and a label that the resample lacks.
        targets += ["", "", "Rare_one, isn't it?", "label 1"]
        predictions += ["", "Rare_one, isn't it?", "rare one", ""]
    measure = table.find(name).measure(rows_of(targets, predictions))
    resample = rng.poisson(1, len(targets)) * (np.arange(len(targets)) != 62)
    for counts in (np.ones(len(targets), int), resample):
        expected = reference(*(np.repeat(x, counts).tolist() for x in (targets, predictions)))
        assert measure(counts.astype(float)) == pytest.approx(100 * expected, rel=1e-10)


@pytest.mark.parametrize(
    ("target", "prediction", "exact", "overlap"),
    [
        ("The Eiffel Tower", "eiffel  tower!", 100, 100),
        ("in the year 1889", "1889", 0, 50),
        ("new york new york", "New York, USA", 0, 400 / 7),
        ("theatre", "atre", 0, 0),
        ("", "the", 100, 100),
        ("", "Paris", 0, 0),
        ("Paris", "", 0, 0),
    ],
)
def test_squad(target, prediction, exact, overlap):
    assert value("squad_em", [target], [prediction]) == exact
    assert value("squad_f1", [target], [prediction]) == pytest.approx(overlap)


@pytest.mark.parametrize(
    ("target", "prediction", "expected"),
    [
        ("Добрый день", "добрый вечер", 50),
        ("Bär", "Bör", 0),
        ("今天下雨", "今天下雪。", 75),
        ("किताब घर", "किताब", 200 / 3),
    ],
)
def test_rouge_reads_any_script(target, prediction, expected):
    assert value("rouge1", [target], [prediction]) == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["rougeL", "rougeLsum"])
@pytest.mark.parametrize("most_kept", [3, 512])
def test_subsequences_are_rouge_scores_where_many_are_as_long(kind, most_kept, monkeypatch):
    monkeypatch.setattr(own_rouge, "_MOST_KEPT", most_kept)
    rng = np.random.default_rng(0)
    for _ in range(200):
        words = [*"abcdefg"[: rng.integers(1, 8)] * 2, "\n", "?"]
        texts = [[" ".join(rng.choice(words, rng.integers(40)))] for _ in range(2)]
        assert value(kind, *texts) == pytest.approx(100 * rouge(kind)(*texts))


@pytest.mark.parametrize("kind", ["rougeL", "rougeLsum"])
def test_rouge_of_a_long_text_takes_linear_memory(kind):
    words = [f"w{number}" for number in range(8000)]
    tracemalloc.start()
    found = value(kind, [" ".join(words)], [" ".join(words[::2] + words[::-2])])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == pytest.approx(100 * 4001 / 8000)
    assert peak < 6e6  # A table of mere bits would take 8 MB.


@pytest.mark.parametrize("name", ["accuracy", "f1", "squad_em", "squad_f1", "rouge1", "rougeL"])
def test_composed_and_decomposed_accents_are_one_text(name):
    assert value(name, ["cafe\u0301"], ["caf\xe9"]) == 100


def test_a_prediction_that_is_no_number_counts_as_the_mean_target():
    targets, predictions = ["1", "2", "4", "5", "8"], ["2", "two", "nan", "7.5", "inf"]
    expected = scipy.stats.pearsonr(np.float64(targets), [2, 4, 4, 7.5, 4])[0]
    assert value("pearson", targets, predictions) == pytest.approx(100 * expected)
    assert value("pearson", ["0", "1"], ["0", "1e300"]) == pytest.approx(100)


def test_what_is_undefined_is_nan():
    assert math.isnan(value("pearson", ["1", "2", "3"], ["0.1"] * 3))
    assert math.isnan(value("spearman", ["1", "2", "3"], ["x", "y", ""]))
    assert math.isnan(value("wer", [""], ["word"]))
    assert math.isnan(value("f1/yes", ["no"], ["no"]))
