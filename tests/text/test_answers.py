"""Several references, extracted answers, numbers, and the metrics of likelihoods."""

import itertools
import math

import numpy as np
import pytest
import sacrebleu
from rouge_score import rouge_scorer

from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring.extraction import Extractor
from t5x_metrics._src.scoring.scorer import Scorer, metric_fns
from tests.text.rows import rows_of


def value(name, rows):
    return table.find(name).measure(rows)(np.ones(len(rows)))


@pytest.fixture(scope="module")
def translations():
    rng = np.random.default_rng(0)

    def text():
        lines = [rng.choice(list("bcdef"), rng.integers(3, 9)) for _ in range(2)]
        return "\n".join(" ".join(words) for words in lines)

    return [[text() for _ in range(1 + n % 3)] for n in range(20)], [text() for _ in range(20)]


@pytest.mark.parametrize(
    ("name", "library"), [("bleu", sacrebleu.BLEU(tokenize="intl")), ("chrf", sacrebleu.CHRF())]
)
def test_bleu_and_chrf_take_all_references(translations, name, library):
    targets, predictions = translations
    expected = library.corpus_score(predictions, list(itertools.zip_longest(*targets))).score
    assert value(name, rows_of(targets, predictions)) == pytest.approx(expected)


@pytest.mark.parametrize("length", [40_000, 70_000])
def test_counts_that_outgrow_two_bytes(length):
    targets, predictions = ["abcdefg", "a" * length, "b" * length], ["abc", "a" * length, "bbb"]
    expected = sacrebleu.corpus_chrf(predictions, [targets]).score
    assert value("chrf", rows_of(targets, predictions)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["rouge1", "rouge2", "rougeL", "rougeLsum"])
def test_rouge_takes_the_best_reference(translations, name):
    score = rouge_scorer.RougeScorer([name]).score_multi
    expected = np.mean([score(*pair)[name].fmeasure for pair in zip(*translations, strict=True)])
    assert value(name, rows_of(*translations)) == pytest.approx(100 * expected)


@pytest.mark.parametrize(
    ("references", "prediction", "expected"),
    [
        (["Bobby Scott", "Bob Russell"], "Bob Russell", [100, 100, 100]),
        (["Bobby Scott", "Bob Russell"], "the bob russell.", [0, 100, 100]),
        (["14 December 1972 UTC", "December 1972"], "1972", [0, 0, 200 / 3]),
        ([""], "", [100, 100, 100]),
        (["the", "moon"], "", [0, 0, 0]),
    ],
)
def test_answers_take_the_best_reference(references, prediction, expected):
    rows = rows_of([references], [prediction])
    found = [value(name, rows) for name in ("accuracy", "squad_em", "squad_f1")]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("name", ["f1", "f1/1", "matthews", "pearson", "wer"])
def test_a_metric_of_one_reference_refuses_several(name):
    Scorer(name).check_targets([["1"], "2"])
    with pytest.raises(ValueError, match=f"`{name}` takes one reference"):
        Scorer(name).check_targets(["1", ["1", "2"]])
    with pytest.raises(ValueError, match="takes one reference"):
        value(name, rows_of([["1", "2"]], ["1"]))


def test_equal_numbers():
    for prediction in ["1,000", "1000.0", " $1,000. ", "1e3", "+01000"]:
        assert value("numeric_accuracy", rows_of(["1000"], [prediction])) == 100
    wrong = [("15", "1,5"), ("1", "-1"), ("1", "1 egg"), (str(2**64), str(2**64 + 1)), ("a", "a")]
    assert value("numeric_accuracy", rows_of(*zip(*wrong, strict=True))) == 0
    with pytest.raises(ValueError, match="`numeric_accuracy` needs numbers, and 1 of 2"):
        Scorer("numeric_accuracy").check_targets(["1", "one"])


@pytest.mark.parametrize(
    ("pattern", "text", "answer"),
    [
        ("A: (.*)", "A: 1\nno, A: 2 \nbye", "2"),
        (r"\d*", "1 and 23.", "23"),
        (r"is (\d)|\((\w)\)", "it is 1, so (B)", "B"),
    ],
)
def test_the_last_match_is_scored(pattern, text, answer):
    row = Extractor(pattern)({"target": [text, "none"], "prediction": text})
    assert (row["target"], row["prediction"], row["output"]) == ([answer, "none"], answer, text)


def test_a_prediction_without_a_match_is_wrong_and_counted(caplog):
    # Without its article, the target `A` is as empty as the missing answer.
    rows = map(Extractor(r"\((\w)\)"), rows_of(["A"] * 4, ["(A)", "(B)", "pass", "(A)"]))
    found = Scorer(["accuracy", "squad_em"]).score(rows)
    assert [found[tag].value for tag in ("accuracy", "squad_em")] == [50, 50]
    assert found["invalid_extractions"].value == 1
    assert "1 prediction(s) have no match of EXTRACT, such as 'pass'" in caplog.text
    with pytest.raises(ValueError, match="EXTRACT must be a regular expression"):
        Extractor("(")


def test_perplexities_are_over_the_whole_set():
    rows = [
        {"target": "abc", "score": -3.0, "scored_tokens": 3, "is_greedy": True},
        {"target": "éé", "score": -9.0, "scored_tokens": 3, "is_greedy": False},
    ]
    assert value("perplexity", rows) == pytest.approx(math.exp(2))
    assert value("example_perplexity", rows) == pytest.approx(math.exp(6))
    assert value("bits_per_byte", rows) == pytest.approx(12 / 7 / math.log(2))
    assert value("greedy_accuracy", rows) == 50
    assert value("example_perplexity", [{"target": "a", "score": -1e4}]) == math.inf


def test_choices_by_likelihood_per_character():
    row = {"target": "éééé", "choices": ["no", "éééé"], "right_choice": 1}
    assert value("accuracy_norm", [row | {"choice_scores": [-2, -3]}]) == 100
    assert value("accuracy_norm", [row | {"choice_scores": [-2, -5]}]) == 0


def test_the_scorer_says_what_the_model_must_give():
    names = ["perplexity", "greedy_accuracy", "accuracy_norm"]
    assert Scorer(names).needs == {"score", "is_greedy", "choice_scores"}
    for name in names:
        with pytest.raises(ValueError, match="which seqio's evaluator does not give"):
            metric_fns([name])


def test_a_tie_between_choices_is_wrong_and_nan_is_an_error():
    def accuracy(choices, scores):
        row = {"target": choices[0], "choices": choices, "right_choice": 0, "choice_scores": scores}
        return Scorer("accuracy_norm").score([row])["accuracy_norm"].value

    assert accuracy(["a", "bb"], [-1, -3]) == accuracy(["a", "a"], [-1, -1]) == 100
    assert accuracy(["a", "bb"], [-1, -2]) == accuracy(["a", "b"], ["-Infinity"] * 2) == 0
    with pytest.raises(ValueError, match="a score is NaN"):
        accuracy(["a", "b"], ["NaN", "NaN"])
