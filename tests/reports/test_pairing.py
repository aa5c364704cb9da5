"""`compare` on folders that `score` wrote: prompts, ids, slices, clusters and seeds."""

import re

import numpy as np
import pytest
import scipy.stats

from t5x_metrics import cli
from t5x_metrics.reports import compare
from tests.reports.folders import command, evaluated, outcomes, records_of, rows_of, scored

A, B = records_of(1), records_of(2, right=0.8)
GAINS = outcomes(B) - outcomes(A)


def mcnemar(gains):
    return pytest.approx(scipy.stats.binomtest(sum(gains > 0), sum(gains != 0)).pvalue)


def test_two_prompts_on_one_file_pair_by_its_rows(tmp_path):
    a = scored(tmp_path / "a", A)
    b = scored(tmp_path / "b", A[::-1], input_template="{topic}: {id} is {question}?")
    comparison = compare(a, b)
    assert comparison["results"][0]["p_value"] == 1
    assert "paired by their records in the file. All inputs differ." in comparison["notes"][0]


def test_two_files_pair_by_their_ids(tmp_path):
    a = scored(tmp_path / "a", A, id_column="id")
    reworded = [record | {"question": f"{record['id'] ** 2}?"} for record in B[::-1]]
    assert compare(a, scored(tmp_path / "b", reworded))["results"][0]["p_value"] == mcnemar(GAINS)


def test_rows_that_name_no_record_pair_without_their_template(tmp_path):
    rows = rows_of(30)[::-1]
    for row in rows:
        row["input"]["inputs_pretokenized"] = f"Say: {row['input']['inputs_pretokenized']}\nA:"
    (result,) = compare(evaluated(tmp_path / "a", rows_of(24)), evaluated(tmp_path / "b", rows))[
        "results"
    ]
    assert result["p_value"] == pytest.approx(2 / 2**6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": 0}, "ID_COLUMN 'id' is 0 in 2 examples"),
        ({"id": "x"}, "no example whose 'id' is 119"),
        ({"label": "elk"}, "under the same 'id', the second has another target for example 120"),
    ],
)
def test_ids_that_do_not_name_the_same_examples(tmp_path, change, message):
    a = scored(tmp_path / "a", A, id_column="id")
    with pytest.raises(ValueError, match=message):
        compare(a, scored(tmp_path / "b", [*B[:-1], B[-1] | change]))


def test_labels_without_inputs_pair_only_in_their_order(tmp_path):
    def bare(name, records):
        kept = [{"label": record["label"], "guess": record["guess"]} for record in records]
        return scored(tmp_path / name, kept, input_template="")

    a = bare("a", A)
    assert compare(a, bare("b", B))["results"][0]["p_value"] == mcnemar(GAINS)
    with pytest.raises(ValueError, match="no inputs to go by"):
        compare(a, bare("c", A[::-1]))


def test_slices_are_tested_and_adjusted(tmp_path):
    a, b = scored(tmp_path / "a", A), scored(tmp_path / "b", B[::-1], slice_by=["topic"])
    whole, art, law = compare(a, b)["results"]
    assert (law["metric"], law["examples"]) == ("accuracy/topic=law", 40)
    assert law["slice"] == {"column": "topic", "value": "law"}
    assert law["a"] == pytest.approx(outcomes(A)[:40].mean())
    assert [each["p_value"] for each in (whole, art, law)] == [
        mcnemar(gains) for gains in (GAINS, GAINS[40:], GAINS[:40])
    ]
    lowest = min(whole, art, law, key=lambda result: result["p_value"])
    assert lowest["adjusted_p_value"] == pytest.approx(3 * lowest["p_value"])


def test_one_runs_clusters_count_for_both(tmp_path):
    b = scored(tmp_path / "b", B[::-1], cluster_by="passage")
    (result,) = compare(scored(tmp_path / "a", A), b)["results"]
    expected = scipy.stats.ttest_1samp(GAINS.reshape(30, 4).mean(axis=1), 0)
    assert result["clusters"] == 30
    assert result["interval"] == pytest.approx(expected.confidence_interval(), abs=0.15)


def test_each_sides_slices_count_with_the_coarser_clusters(tmp_path):
    def with_chapters(records):
        return [record | {"chapter": record["id"] // 10} for record in records]

    a = scored(tmp_path / "a", with_chapters(A), cluster_by="passage", slice_by=["topic"])
    b = scored(tmp_path / "b", with_chapters(B)[::-1], cluster_by="chapter", slice_by=["label"])
    comparison = compare(a, b)
    results = {result["metric"]: result for result in comparison["results"]}
    assert len(results) == 1 + 2 + 3
    assert "clustered by 'chapter'" in comparison["notes"][0]
    for tag, gains in [("accuracy", GAINS), ("accuracy/topic=art", GAINS[40:])]:
        expected = scipy.stats.ttest_1samp(gains.reshape(-1, 10).mean(axis=1), 0)
        assert results[tag]["interval"] == pytest.approx(expected.confidence_interval(), abs=0.6)
    is_owl = [record["label"] == "owl" for record in A]
    assert results["accuracy/label=owl"]["difference"] == pytest.approx(GAINS[is_owl].mean())
    for swapped in compare(b, a)["results"]:
        if swapped["clusters"] < 6:
            assert swapped["interval"] is None
            continue
        low, high = results[swapped["metric"]]["interval"]
        assert swapped["interval"] == pytest.approx([-high, -low])


def test_equal_records_pair_by_their_inputs(tmp_path):
    rows = [row | {"record_digest": str(number % 2)} for number, row in enumerate(rows_of(20))]
    a = evaluated(tmp_path / "a", rows)
    comparison = compare(a, evaluated(tmp_path / "b", rows[::-1]))
    assert (comparison["results"], comparison["notes"]) == (compare(a, a)["results"], [])


def test_seeds_that_scatter_make_a_difference_uncertain(tmp_path, capsys):
    records = [records_of(seed, right=right) for seed, right in enumerate([0.2, 0.9, 0.7, 1.0])]
    runs = [scored(tmp_path / f"run{seed}", own) for seed, own in enumerate(records)]
    (result,) = compare(runs[:2], runs[2:])["results"]
    means = [outcomes(own).mean() for own in records]
    assert result["difference"] == pytest.approx(np.mean(means[2:]) - np.mean(means[:2]))
    assert compare(runs[0], runs[2])["results"][0]["p_value"] < 0.001
    assert result["p_value"] == pytest.approx(
        scipy.stats.ttest_ind(means[:2], means[2:], equal_var=False).pvalue, abs=0.02
    )

    command("compare", runs[0], "--vs", *runs[1:])
    printed = capsys.readouterr().out
    assert re.findall(r"(?m)^([AB]): ", printed) == list("ABBB")
    assert "the choice of examples and of seeds" in printed
    assert "run0 is one seed" in printed
    assert cli.main(["compare", *map(str, runs)]) != 0
    assert "--vs" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot count as two seeds"):
        compare([runs[0], f"{runs[0]}@0"], runs[2:])


def test_ids_pair_however_a_tool_spelt_them(tmp_path):
    a = scored(tmp_path / "a", A, id_column="id")
    b = scored(tmp_path / "b", [record | {"id": f"{record['id']}.0"} for record in B[::-1]])
    assert compare(a, b)["results"][0]["difference"] == pytest.approx(GAINS.mean())
