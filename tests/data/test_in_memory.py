"""Rows in memory give the examples that the same rows give from a file."""

import copy
import datetime
import decimal
import json
import pickle
import types

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from t5x_metrics._src.data.files.memory import held, is_rows
from t5x_metrics._src.data.files.pairs import PairReader, text_fields
from t5x_metrics._src.data.files.tables import Table

ROWS = [
    {"id": 7, "Text": "é\n", "score": 0.5, "answers": [{"text": "a"}, {"text": "b"}], "label": 0},
    {"id": 8, "Text": "x", "score": None, "answers": [{"text": "c"}], "label": 1},
    {"id": 9, "Text": "y", "score": 2.0, "answers": [{"text": "d"}], "label": 1},
]
KINDS = {
    "list": copy.deepcopy,
    "mappings": lambda rows: tuple(map(types.MappingProxyType, rows)),
    "arrow": pa.Table.from_pylist,
    "batch": pa.RecordBatch.from_pylist,
    "pandas": pd.DataFrame,
    "nullable": lambda rows: pd.DataFrame(rows).astype({"id": "Int64", "score": "Float64"}),
    "pandas of arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(),  # Lists are arrays.
    "polars": pl.DataFrame,
    "datasets": datasets.Dataset.from_list,
}


def read(data, inputs="{text}", target="{label}", **options):
    reader = PairReader(inputs, target, **options)
    table = reader.open(data)
    reader.check_tables([table])
    return [text_fields(pair) for pair in reader.read(table, keep_columns=True)]


def texts(data, *templates, **options):
    return [tuple(row["input"].values()) for row in read(data, *templates, **options)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_reads_as_a_file_does(write, kind):
    file = write("a.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS))
    data = KINDS[kind](ROWS)
    assert is_rows(data)
    assert Table(data).stem == "data"
    for settings in ({}, {"target": "{answers[].text}"}, {"records": "answers[]"}):
        assert read(data, **settings) == read(file, **settings)
    with pytest.raises(ValueError, match=r"<3 rows in memory>, row 2 \(position 1\): 'score' is"):
        read(data, "{score}")
    with pytest.raises(ValueError, match=r"row 1 .*'txt', but there are \['id', 'Text'"):
        read(data, "{txt}")


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_equal_by_their_content(kind):
    rows, make = held(KINDS[kind](ROWS)), KINDS[kind]
    assert rows == held(make(ROWS)) == pickle.loads(pickle.dumps(rows))
    assert repr(rows) == f"<3 rows, {rows.digest[:16]}>"
    as_text = [row | {"label": str(row["label"])} for row in ROWS]
    others = [ROWS, ROWS[::-1], ROWS[:2], [ROWS[0] | {"id": 6}, *ROWS[1:]], as_text]
    assert len({Table(make(other)).digest() for other in others}) == len(others)


def test_a_digest_does_not_depend_on_how_a_table_lies_in_memory():
    table = pa.Table.from_pylist(ROWS)
    assert held(table) == held(pa.concat_tables([table[:1], table[1:], table])[:3])


def test_the_types_of_pandas_read_as_from_parquet(tmp_path):
    frame = pd.DataFrame(
        {
            "text": pd.Categorical(["a", "b", "a"]),
            "label": pd.Categorical([1, 0, 1]),
            "single": np.array([3.8, 1, 0.1], np.float32),
            "nullable": pd.array([3.8, None, 1], "Float32"),
            "backed": pd.array([3.8, None, 1], "float32[pyarrow]"),
            "large": pd.array([2**60 + 1, None, 0], "Int64"),
            "flag": pd.array([True, False, None], "boolean"),
            "note": ["n", None, "m"],
            "at": pd.to_datetime(["2024-02-01 00:00", None, "2024-02-01 10:30"], utc=True),
            "day": [datetime.date(2024, 2, 1)] * 3,
            "vector": [np.array([1.1, 2], np.float32)] * 3,
        },
        index=pd.Index(["x", "y", "z"], name="key"),
    )
    frame.to_parquet(file := tmp_path / "a.parquet")
    inputs = "{key} {text} {single} {day}"
    assert read(frame, inputs) == read(file, inputs) == read(pl.read_parquet(file), inputs)
    assert texts(frame[:1], "{backed} {large} {flag} {at}") == [
        ("3.8 1152921504606846977 true 2024-02-01 00:00:00+00:00", "1")
    ]


def test_labels_that_a_gap_made_floats(tmp_path):
    frame = pd.DataFrame({"text": list("abc"), "label": [1, None, 0]})
    with pytest.raises(ValueError, match=r"row 2 \(position 1\): 'label' is null"):
        read(frame)
    frame.dropna().to_csv(file := tmp_path / "a.csv", index=False)
    assert texts(frame.dropna()) == texts(file)
    assert "columns" not in read(frame.dropna())[0]  # The index, now 0 and 2, is none.
    assert texts(frame.dropna(), labels={0: "no", 1: "yes"}) == [("a", "yes"), ("c", "no")]


@pytest.mark.parametrize("gap", [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT])
def test_a_gap_is_never_text(gap):
    rows = [{"text": "a", "label": "x", "guess": gap}, {"text": "b", "label": "y", "guess": "y"}]
    for data in (rows, pd.DataFrame(rows, dtype=object)):
        assert read(data)[0]["columns"] == {"guess": None}
        assert read(data, prediction_template="{guess}")[0]["prediction"] == ""
        with pytest.raises(ValueError, match=r"row 1 .*'guess' is (null|NaN)"):
            read(data, "{guess}")


def test_each_value_keeps_its_own_type():
    values = {
        "1": 1,
        "2.5": 2.5,
        "true": np.True_,
        "007": np.str_("007"),
        "3.8": np.float32(3.8),
        "4": np.array(4),
        "1.10": decimal.Decimal("1.10"),
        "é": "é".encode(),
        "2024-02-01": np.datetime64("2024-02-01"),
        "2024-02-01 10:30:00": np.datetime64("2024-02-01T10:30", "ns"),
        "2024-02": pd.Period("2024-02"),
    }
    rows = [{0: value, np.int64(1): "x"} for value in values.values()]
    for data in (rows, pd.DataFrame(rows)):
        assert texts(data, "{0}", "{1}") == [(text, "x") for text in values]


def test_ragged_dicts_read_as_jsonl_does():
    rows = [{"text": "a", "label": "x", "more": 1}, {"label": "y", "text": "b"}, {"text": "c"}]
    assert [row.get("columns") for row in read(rows[:2])] == [{"more": 1}, None]
    with pytest.raises(ValueError, match=r"row 3 .*'label', but there are \['text'\]"):
        read(rows)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_data_set_reads_in_its_own_order_and_as_its_parquet_file(tmp_path, is_mapped):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"])
    )
    columns = {"text": list(map(str, range(600))), "label": [-1, 0, 1] * 200}
    whole = datasets.Dataset.from_dict(columns, features)
    if is_mapped:
        whole.save_to_disk(tmp_path / "saved")
        whole = datasets.load_from_disk(tmp_path / "saved")
    data = whole.shuffle(seed=0).filter(lambda row: row["label"] >= 0).select(range(5, 305))
    expected = [(row["text"], str(row["label"])) for row in data]
    data.to_parquet(file := tmp_path / "a.parquet")
    rows = held(data)
    data.set_format("numpy", columns=["text"])
    assert texts(rows) == texts(data) == texts(file) == expected
    with pytest.raises(ValueError, match=r"row 1 .*'label' is null"):
        read(whole)


def test_later_changes_do_not_reach_the_rows():
    labels = np.array([0, 1])
    columns = {"text": ["a", "b"], "label": labels}
    dicts = [{"text": [text], "label": label} for text, label in zip("ab", labels, strict=True)]
    frame = pd.DataFrame(columns, copy=False)
    table = pa.table(columns)
    kept = [held(data) for data in (frame, table, pl.DataFrame(columns), datasets.Dataset(table))]
    of_dicts = held(dicts)
    labels[0], frame.loc[1, "text"], dicts[0]["text"][0] = 5, "changed", "changed"
    assert table["label"][0].as_py() == 5
    for found in (*map(texts, kept), texts(of_dicts, "{text[0]}")):
        assert found == [("a", "0"), ("b", "1")]


def test_paths_are_no_rows():
    for file in (None, "a.csv", ["a.en", "a.de"], {"a": "a.csv", "b": ("b.en", "b.de")}):
        assert (is_rows(file), held(file)) == (False, file)
    assert held({"a": "a.csv", "b": ROWS}) == {"a": "a.csv", "b": held(ROWS)}


ONE = [{"text": "a", "label": 0}]
DATA_SET = datasets.Dataset.from_list(ONE)
MISTAKES = [
    (iter(ONE), r"Give `list\(data\)`"),
    (DATA_SET.to_iterable_dataset(), r"IterableDataset is none. Give `list\(data\)`"),
    (pa.Table.from_pylist(ONE).to_reader(), "read_all"),
    (pl.LazyFrame(ONE), "collect"),
    (datasets.DatasetDict(train=DATA_SET, test=DATA_SET), r"\['train', 'test'\].*data\['test'\]"),
    (DATA_SET.with_transform(dict), "has a transform"),
    ({"text": ["a"], "label": [0]}, "dict of columns"),
    (["a", "b", "c"], "Rows in memory are a list of dicts"),
    ([("a", 0)], "needs names"),
    (pd.Series(["a"]), "cannot take this Series"),
    ([], "list, has no rows"),
    (pd.DataFrame(ONE)[:0], "DataFrame, has no rows"),
    ([*ONE, "b"], "row 2 .*must be a dict"),
    ([*ONE, {"text": {"a"}}], "row 2 .*'text' cannot be read .*a set"),
    ([{"text": b"\xff"}], "row 1 .*'text' cannot be read"),
    ([{1: "a", "1": "b"}], "spell one name"),
    ([{"text": "\ud83d", "label": 0}], "half of a character"),
    ([{"text": "x" * 1_000_001, "label": 0}], "row 1 .*limit"),
    (pd.DataFrame([["a", "b"]], columns=["text"] * 2), "2 columns named 'text'"),
    (pa.table([["a"], ["b"]], ["label"] * 2), "2 columns named 'label'"),
    (pl.DataFrame({"text": pl.Series(["a"], dtype=pl.Object)}), "holds Python objects"),
]


@pytest.mark.parametrize(("data", "message"), MISTAKES, ids=[case[1] for case in MISTAKES])
def test_what_cannot_be_read_is_refused_with_the_way_out(data, message):
    with pytest.raises(ValueError, match=message):
        read(data)
