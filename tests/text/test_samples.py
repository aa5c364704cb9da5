"""Several samples an example, equal mathematics, JSON, and examples that were trained on."""

import concurrent.futures
import importlib.util
import itertools

import numpy as np
import pytest
import sacrebleu
import scipy.stats

import t5x_metrics as tm
from t5x_metrics._src.scoring import mathematics
from t5x_metrics._src.scoring.scorer import Scorer
from tests.cli.test_reference_values import FOLDER, needs_data

needs_math = pytest.mark.skipif(
    not importlib.util.find_spec("math_verify"), reason="The extra `benchmarks` is not installed"
)


def score(metrics, examples, folder=None, **settings):
    rows = [{"id": n, "right": a, "tries": b} for n, (a, b) in enumerate(examples)]
    text = {"target_template": "{right}", "prediction_template": "{tries}"}
    return tm.score(tm.TextTask(rows, metrics=metrics, **text | settings), folder)["data"]


def stored(task, name):
    return [row["metrics"][name] for row in task.rows()]


def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_right_sample():
    rng = np.random.default_rng(0)
    tries = [rng.choice(["a", "b", "c"], rng.integers(3, 7)).tolist() for _ in range(30)]
    task = score(["accuracy", "pass@1", "pass@3"], [("a", own) for own in tries])
    shares = [np.mean(["a" in draw for draw in itertools.combinations(own, 3)]) for own in tries]
    assert stored(task, "pass@3") == pytest.approx(100 * np.array(shares))
    assert task["pass@3"].value == pytest.approx(100 * np.mean(shares))
    assert task["pass@1"].value == pytest.approx(task["accuracy"].value)


def test_the_example_is_the_unit(tmp_path):
    metrics, outcomes = ["accuracy", "pass@1", "majority_accuracy", "f1"], list("aab" * 10)
    once = score(metrics, [("a", each) for each in outcomes])
    copied = score(metrics, [("a", [each] * 16) for each in outcomes])
    for name in metrics:
        assert tuple(copied[name].interval) == pytest.approx(tuple(once[name].interval))
        assert copied[name].examples == 30

    right = np.random.default_rng(0).binomial(4, [[0.4], [0.6]], (2, 200))
    for run, counts in zip("ab", right, strict=True):
        examples = [("a", ["a"] * n + ["b"] * (4 - n)) for n in counts]
        task = score(["accuracy"], examples, tmp_path / run, id_column="id")
        theirs = scipy.stats.ttest_1samp(25 * counts, 0).confidence_interval()
        assert tuple(task["accuracy"].interval) == pytest.approx(tuple(theirs), abs=0.1)
    compared = tm.reports.compare(tmp_path / "a", tmp_path / "b")
    theirs = scipy.stats.ttest_rel(25 * right[1], 25 * right[0]).confidence_interval()
    assert f"{theirs.low:.6f}"[:-1] in str(dict(compared))


def test_a_majority_shares_ties_and_counts_no_missing_answer():
    tries = [
        ["A: 7", "A: 7.0", "A: 8"],
        ["A: 7", "A: 8", "A: 9"],
        ["A: 7", "A: none", "A: none", "?", "?"],
        ["A: 7", "A: 1,000", "A: 1000"],
        ["?"],
    ]
    metrics = ["numeric_accuracy", "accuracy", "majority_accuracy"]
    task = score(metrics, [("7", own) for own in tries], extract="A: (.*)")
    assert stored(task, "majority_accuracy") == pytest.approx([100, 100 / 3, 100, 0, 0])
    assert (task["invalid_extractions"].value, task["invalid_answers"].value) == (3, 2)
    task = score(metrics[1:], [("7", own) for own in tries], extract="A: (.*)")
    assert stored(task, "majority_accuracy") == pytest.approx([100 / 3, 100 / 3, 0, 100 / 3, 0])


def test_other_metrics_average_over_the_samples():
    def size(row):
        return len(row["prediction"])

    def longest(targets, predictions):
        return {"longest": max(map(len, predictions))}

    targets = ["the cat sat on the mat", "a dog ran far away"]
    tries = [["the cat sat on a mat", "a cat"], ["a dog ran far", "a dog ran far away"]]
    task = score(["bleu", size, longest], list(zip(targets, tries, strict=True)))
    by_sample = [sacrebleu.corpus_bleu(own, [targets]).score for own in zip(*tries, strict=True)]
    assert task["bleu"].value == pytest.approx(np.mean(by_sample))
    assert (stored(task, "size"), task["longest"].value) == ([12.5, 15.5], 19)
    assert [own["metrics"]["size"] for own in next(task.rows())["samples"]] == [20, 5]


def test_too_few_samples_are_refused_before_a_scorer_is_called():
    def judge(row):
        raise AssertionError

    with pytest.raises(ValueError, match="needs 4 samples, and each example has 2"):
        Scorer(["accuracy", "pass@4"], num_samples=2)
    uneven = [("a b c d", ["a", "b"]), ("a b c d", ["a"])]
    with pytest.raises(ValueError, match="needs 2 samples, and example 2 has 1"):
        score([judge, "accuracy", "pass@2"], uneven)
    with pytest.raises(ValueError, match="Example 2 has another number of samples"):
        score([judge, "bleu"], uneven)
    with pytest.raises(ValueError, match="which samples are right"):
        Scorer(["pass@1"])


@needs_data
def test_gsm8ks_published_solutions():
    models = ["6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"]
    task = tm.TextTask(
        FOLDER / "data/gsm8k/model_solutions.jsonl",
        "gsm8k",
        target_template="{ground_truth}",
        prediction_template=[f"{{{model}.solution}}" for model in models],
        extract="A: (.*)",
    )
    found = tm.score(task, metrics=["numeric_accuracy", "pass@1", "pass@4"])["gsm8k"]
    assert [round(found[name].value, 2) for name in ("pass@1", "pass@4")] == [37.93, 67.25]


EQUAL = [
    (r"\frac{1}{2}", r"Of 3 ways, we get \boxed{0.5}. That took 2 steps."),
    ("x^2+2x+1", "(x+1)^2"),
    (r"So it is $\boxed{2\sqrt{2}}$.", r"\sqrt{8}"),
    ("18", "She makes 9 * 2 = 18 dollars."),
    ("1000", "$1,000."),
    ("4 + 3 is 7\n#### 7", "A: 7"),
    (r"\text{Monday}", r"\boxed{\text{Monday}}"),
    (["3", "-3"], "x = -3"),
    ("Monday", r"\boxed{Monday}"),
    ("2a + bx", "bx + 2a"),
]
UNEQUAL = [
    ("x^2+1", "3"),
    ("x^2+1", "y^2+1"),
    (r"2\sqrt{3}", "2"),
    ("5", r"It may be 5, but I say \boxed{6}"),
    ("(1, 2)", "(2, 1)"),
    ("Paris", "Pairs"),
    ("2", "I do not know"),
    ("0", ""),
]


@needs_math
@pytest.mark.slow
def test_equal_mathematics_on_any_thread(monkeypatch):
    monkeypatch.setattr(mathematics, "SECONDS", 1.5)
    examples = [("1", r"\boxed{9^{9^{9^9}}}"), *EQUAL, *UNEQUAL]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        task = pool.submit(score, ["math_accuracy"], examples).result()
    assert stored(task, "math_accuracy") == [0] + [100] * len(EQUAL) + [0] * len(UNEQUAL)
    assert task["invalid_math"].value == 3

    tries = [["1/2", "0.5", "3"], ["1/2", "2/6", r"\frac13"], ["0.5", "no idea", "no idea"]]
    task = score(["math_accuracy", "majority_accuracy"], [("1/2", own) for own in tries])
    assert stored(task, "majority_accuracy") == [100, 0, 100]
    with pytest.raises(ValueError, match="no answer in 1 of 1 targets"):
        score(["math_accuracy"], [("ask the teacher", "1")])


@pytest.mark.parametrize(
    ("is_valid", "texts"),
    [
        (
            100,
            ["[1, null]", ' "\\"[" ', "9" * 5000, "[" * 200 + "]" * 200, f'"{"[" * 999}"'],
        ),
        (0, ["", "NaN", '{"a": -Infinity}', "{'a': 1}", "[1,]", "{} {}", "[" * 10**5, '"' * 10**5]),
    ],
)
def test_json(is_valid, texts):
    rows = [{"prediction": text} for text in texts]
    assert Scorer("json_valid", has_targets=False).score(rows)["json_valid"].value == is_valid


def test_each_metric_is_also_given_without_the_examples_that_were_trained_on():
    def share(targets, predictions):
        return {"share": predictions.count("a") / len(targets)}

    def values(rows):
        return {tag: x.value for tag, x in Scorer(["accuracy", "f1", share]).score(rows).items()}

    unseen = [{"target": a, "prediction": b} for a, b in ["aa", "ab", "bb"] * 5]
    seen = [{"target": "a", "prediction": "a", "in_training": True}] * 4
    found, alone = values(seen + unseen), values(unseen)
    assert (found["examples_in_training"], found["examples/in_training=false"]) == (4, 15)
    for tag in ("accuracy", "f1", "share"):
        assert found[f"{tag}/in_training=false"] == alone[tag] != found[tag]
    assert found["f1/in_training=false/ci95_low"] == alone["f1/ci95_low"]
    assert [tag for tag in [*values(seen), *alone] if "training" in tag] == ["examples_in_training"]
