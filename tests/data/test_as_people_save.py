"""A file as people save it gives its clean form's result, or an error with the line."""

import csv
import gzip
import io
import json
import logging
import pathlib
import re
import unicodedata
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from t5x_metrics._src.data.files import format, json_files
from t5x_metrics._src.data.files.pairs import PairReader, text_fields
from t5x_metrics._src.scoring.extraction import Extractor
from t5x_metrics._src.scoring.grouping import as_label
from t5x_metrics._src.scoring.scorer import Scorer
from tests.data.test_published_files import arrow, jsonl, workbook

HEAD = "targets,predictions\n"
NAMES = ["id", "targets", "predictions"]
DECOMPOSED = unicodedata.normalize("NFD", "café")


def read(file, inputs="", target="{targets}", prediction="{predictions}", **options):
    reader = PairReader(inputs, target, prediction_template=prediction, **options)
    table = reader.open(file)
    reader.check_tables([table])
    return list(reader.read(table, keep_columns=True))


def score(file, metric="accuracy", **options):
    found = Scorer(metric).score(map(text_fields, read(file, **options)))
    return found[metric].value


def targets(file, **options):
    return [pair.target for pair in read(file, "{id}", prediction=None, **options)]


def in_format(suffix, rows):
    """Of NAMES. None is a gap."""
    records = [dict(zip(NAMES, row, strict=True)) for row in rows]
    if suffix in ("csv", "tsv"):
        text = io.StringIO()
        csv.writer(text, delimiter="," if suffix == "csv" else "\t").writerows([NAMES, *rows])
        return text.getvalue()
    if suffix == "xlsx":
        return workbook(data=[NAMES, *rows])
    if suffix in ("parquet", "arrow"):
        writer = pq.ParquetWriter if suffix == "parquet" else pa.ipc.new_stream
        return arrow(pa.Table.from_pylist(records), writer)
    return jsonl(*records) if suffix == "jsonl" else json.dumps(records, indent=1)


def with_xml(content, old, new):
    """The workbook as a program would write it that openpyxl cannot imitate."""
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(changed, "w") as copy:
        parts = {name: source.read(name).decode() for name in source.namelist()}
        assert any(re.search(old, text) for text in parts.values())
        for name, text in parts.items():
            copy.writestr(name, re.sub(old, new, text))
    return changed.getvalue()


SUFFIXES = ["csv", "tsv", "jsonl", "json", "parquet", "arrow", "xlsx"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("labels", [None, {0: "no", 1: "yes"}])
def test_a_column_that_a_gap_made_floats(write, suffix, labels):
    rows = [("a", 1, 1.0), ("b", 0, 0.0), ("c", 1, 1.0), ("d", 0, None)]
    assert score(write(f"a.{suffix}", in_format(suffix, rows)), labels=labels) == 75


@pytest.mark.parametrize(
    ("rows", "accuracy"),
    [
        ("TRUE,True\nfalse,FALSE\nTrue,false", 200 / 3),
        (f"café,{DECOMPOSED}\n{DECOMPOSED},café", 100),
        ("1.0,1\n-2.0,-2\n0.0,-0.0", 100),
        ("1,1.000000000000000000e+00\n25,2.50E+01\n3,3.00\n4E+00,4\n\uff15,5", 100),
        ("1,1.0\n2.5,2.5\nother,other", 100),
        ("1.1,1.10\n007,7\n7,007\n1000,1e3\nus,US", 0),
        (f"{2**64 + 1},{2**64}.0", 0),
        ("250.0,250.00\n250.00,250\n250,250", 100 / 3),
    ],
)
def test_spellings_of_a_label(write, rows, accuracy):
    assert score(write("a.csv", HEAD + rows)) == pytest.approx(accuracy)


def test_a_wrong_prediction_counts_for_the_label_that_it_spells(write):
    actual, predicted = np.random.default_rng(0).integers(3, size=(2, 40))
    rows = "".join(f"{a},{float(p)}\n" for a, p in zip(actual, predicted, strict=True))
    file = write("a.csv", HEAD + rows)
    expected = metrics.f1_score(actual, predicted, average=None)
    assert score(file, "f1") == pytest.approx(100 * expected.mean())
    assert score(file, "f1/2") == pytest.approx(100 * expected[2])


def test_what_a_model_wrote_is_compared_as_written(write):
    assert score(write("rows.jsonl", jsonl({"targets": 1, "predictions": "1.0"}))) == 0
    assert Scorer("accuracy").score([{"target": "1", "prediction": "1.0"}])["accuracy"].value == 0


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1.0 1 0.0 0", "1 1 0 0"),
        ("TRUE True True FALSE", "True True True FALSE"),
        ("5.0 3.8 0.0", "5.0 3.8 0.0"),
        ("1.0 0.0", "1.0 0.0"),
        ("2.0 2 Paris Rome", "2.0 2 Paris Rome"),
    ],
)
def test_a_model_gets_one_spelling_of_a_label_and_other_targets_as_written(write, cells, expected):
    file = write("a.csv", in_format("csv", [("q", cell, "") for cell in cells.split()]))
    assert targets(file) == expected.split()


def test_labels_and_choices_are_found_in_any_spelling(write):
    file = write("a.csv", f"id,targets\na,1.0\nb,TRUE\nc,{DECOMPOSED}\n")
    assert targets(file, labels={1: "x", "true": "y", "café": "z"}) == ["x", "y", "z"]
    assert targets(file, choices=["1", "True", "café"]) == ["1", "True", "café"]
    assert targets(file, labels={1: "x", "1.0": "w", "True": "y", "café": "z"})[0] == "w"
    with pytest.raises(ValueError, match=r"line 2: the target '1\.10' is not among the LABELS"):
        targets(write("b.csv", "id,targets\na,1.10\n"), labels={"1.1": "x"})


def test_slices_clusters_and_ids_in_several_spellings(caplog):
    def scored(values, **grouping):
        rows = [
            {"target": "a", "prediction": "ab"[n % 3 == 0], "columns": {"c": value}}
            for n, value in enumerate(values)
        ]
        found = Scorer("accuracy", **grouping).score(rows)
        return {tag: scalar.value for tag, scalar in found.items()}

    clean = ["geo", "geo", 1, 1, "café", "café", "True", "True", "True"]
    saved = [" geo ", "geo", 1, "1.0", DECOMPOSED, "café", True, "True", "True"]
    for grouping in ({"slice_by": "c"}, {"cluster_by": "c"}):
        assert scored(saved, **grouping) == scored(clean, **grouping)
    assert not caplog.text
    distinct = ["1.1", "1.10", "007", "7", "2.0", "us", "US"]
    assert {f"examples/c={value}" for value in distinct} <= scored(distinct, slice_by="c").keys()
    assert "has a slice for both 'us' and 'US'" in caplog.text
    assert list(map(as_label, saved)) == list(map(as_label, clean))
    assert len(set(map(as_label, distinct))) == len(distinct)


OPPOSED = [("a", 1, 4), ("b", 2, 3), ("c", 3, 2), ("d", 4, 1)]

WORDS = [("a", "yes", "yes"), ("b", "no", "yes"), ("c", "no", "no")]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ([*OPPOSED, ("Total", 10, 10)], 6),
        ([*OPPOSED, (None, 2.5, 2.5)], 6),
        ([*OPPOSED, ("Mean", 2.5, 2.5), ("St. dev.", 1.29, 1.29)], 6),
        ([*WORDS, ("Total", 3, 2)], 5),
        ([*WORDS, ("Total", "3 rows", "2 right")], 5),
        ([*WORDS, (None, "Accuracy", "67%")], 5),
        ([*OPPOSED, (None, 10, 10)], 6),
        ([*OPPOSED, ("Yhteensä", 10, 10)], 6),
        ([*OPPOSED, ("Average:", 2.5, 2.5)], 6),
        ([*OPPOSED, ("Total", 100, 90)], 6),
        ([*OPPOSED, ("Count", 4, 4)], 6),
        ([*OPPOSED, (None, "Total", 10)], 6),
        ([*OPPOSED, ("Total", None, 10)], 6),
        ([("Total", 10, 10), *OPPOSED], 2),
        ([*OPPOSED, ("Subtotal", 10, 10), *OPPOSED], 6),
        ([(1, 0, 1), (2, 1, 1), (3, 1, 0), ("Median", 1, 1)], 5),
        ([(None, "-", "-"), ("a", "yes", "no")], 2),
        ([(None, "stars", "stars"), *OPPOSED], 2),
        ([*OPPOSED, ("e", "NA", "NA"), *OPPOSED], 6),
        ([*OPPOSED, ("e", 1, "#N/A"), *OPPOSED], 6),
        ([*OPPOSED, NAMES, *OPPOSED], 6),
    ],
)
def test_a_row_that_is_no_example_is_refused(write, suffix, rows, line):
    with pytest.raises(ValueError, match=rf"a\.{suffix}, (line|row) {line}: "):
        read(write(f"a.{suffix}", in_format(suffix, rows)))


@pytest.mark.parametrize(
    "rows",
    [
        OPPOSED,
        [("good", 1, 1), ("bad", 0, 0), ("fine", 1, 0), ("total", 1, 1)],
        [("a", 0, 0), ("b", 1, 1), ("c", 2, 2), ("d", 3, 3)],
        [("sum", 1, 1), ("product", 2, 2), ("product", 1, 1), ("sum", 40, 40)],
        [("a", "NA", "NA"), ("b", "DE", "DE"), ("c", "FR", "NA"), ("d", "US", "US")],
        [*OPPOSED, ("e", "1/2", "1/2")],
        [*OPPOSED, ("e", 2.5, 2.5)],
        [*WORDS, ("total", "no", "no")],
        [*WORDS, ("count", "3", "three")],
        [(f"2^{n}", 2**n, 2**n) for n in range(13)],
    ],
)
def test_examples_that_resemble_such_rows_are_read(write, rows, caplog):
    assert len(read(write("a.csv", in_format("csv", rows)))) == len(rows)
    assert not caplog.messages


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_empty_target_is_refused_unless_it_is_declared(write, suffix):
    file = write(f"a.{suffix}", in_format(suffix, [("a", "x", "y"), ("b", "", "")]))
    for target in ("{targets}", ["{targets}", "{targets}"]):
        with pytest.raises(ValueError, match=r"\w [23]: the target is empty.*'\{targets\}', ''\]"):
            read(file, target=target)
    assert score(file, target=["{targets}", ""]) == 50
    assert read(file, target=["{targets}", ""])[0].references == ()  # Stored runs' digests hold.


def test_a_row_with_nothing_in_it_is_skipped(write):
    wrong, blank = {"targets": "a", "predictions": "b"}, {"targets": "", "predictions": None}
    assert score(write("a.jsonl", jsonl(wrong, blank))) == 0
    files = [write("hypotheses.txt", "b\n\n"), write("references.txt", "a\n\n")]
    assert score(files, prediction="{inputs}") == 0


def test_empty_predictions_are_counted_and_a_whole_empty_column_is_refused(write, caplog):
    assert score(write("a.csv", HEAD + "a,a\nb,\n")) == 50
    assert "line 3: the first of 1 row(s) whose prediction is empty" in caplog.text
    with pytest.raises(ValueError, match="every prediction is empty"):
        read(write("a.csv", HEAD + "a,\nb,\n"))


def test_formulas_need_their_saved_values(write):
    content = in_format("xlsx", [("a", 1, 1), ("b", 0, "=B3")])
    unsaved = r"row 3: the column 'predictions' has a formula with no saved value"
    zero = with_xml(content, r"<v ?/>|<v></v>", "<v>0</v>")  # As XlsxWriter leaves it.
    for each in (content, zero):
        with pytest.raises(ValueError, match=unsaved):
            read(write("a.xlsx", each))
    assert score(write("a.xlsx", with_xml(zero, ' fullCalcOnLoad="1"', ""))) == 100
    assert score(write("a.xlsx", with_xml(content, '<c r="C3"', '<c r="C3" t="str"'))) == 50
    assert targets(write("a.xlsx", content)) == ["1", "0"]  # No setting names that column.


def test_sheets(write):
    book = openpyxl.load_workbook(io.BytesIO(workbook(old=[NAMES, ("a", 0, 1)], new=[])))
    for row in [[], [None, *NAMES], [None, "geo", 1, 1], [None, None, 0, 0]]:
        book["new"].append(row)
    book["new"].merge_cells("B3:B4")
    book.save(file := write("a.xlsx", ""))
    with pytest.raises(ValueError, match=r"sheets \['old', 'new'\] has the columns. Set RECORDS"):
        read(file)
    assert score(file, records="old") == 0
    with pytest.raises(ValueError, match="RECORDS is 'New', but the sheets"):
        read(file, records="New")
    book["old"].sheet_state = "hidden"
    book.save(file)
    assert [pair.columns for pair in read(file)] == [{"id": "geo"}] * 2
    book["new"]["C4"] = "=1"
    book.save(file)
    with pytest.raises(ValueError, match="row 4: the column 'targets' has a formula"):
        read(file)


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ('"one,a,b\ntwo",c,c', 2),
        ('one,a,"b\ntwo,c,c"', 2),
        ('x,a,a\n"one, a, b\ntwo", c, c', 3),
        ('"true\nlines",a,a\n"one,a,b\nmore, still,a,a\ntwo",c,c', 4),
        ('"one,a,b\ntwo",c,c\n"true\nlines",a,a', 2),
    ],
)
def test_stray_quotes_that_join_lines_are_refused(write, rows, line):
    with pytest.raises(ValueError, match=f"line {line}: quotes make one row of"):
        read(write("a.csv", f"id,targets,predictions\n{rows}\n"))


@pytest.mark.parametrize(
    ("texts", "quoting"),
    [
        (["Hello\nWell, yes"], csv.QUOTE_MINIMAL),
        (["Thanks\nfor the $1,000"], csv.QUOTE_MINIMAL),
        (["x = 1\nf(a,b)", "two\nlines"], csv.QUOTE_MINIMAL),
        (['say "a"\n0,b'], csv.QUOTE_MINIMAL),
        (["a\n0,b"], csv.QUOTE_ALL),
    ],
)
def test_true_texts_of_several_lines_are_read(write, texts, quoting, caplog):
    content = io.StringIO()
    csv.writer(content, quoting=quoting).writerows([("targets", "id"), *((0, t) for t in texts)])
    found = read(write("a.csv", content.getvalue()), "{id}", prediction=None)
    assert ([pair.input for pair in found], caplog.messages) == (texts, [])


def test_a_letter_that_opens_with_a_greeting_is_read(write):
    file = write("a.csv", 'id,targets\n"Hello,\n\nI lost my card",lost\nHi,greeting\n')
    assert targets(file) == ["lost", "greeting"]


def test_json_may_have_a_spreadsheets_error_for_an_answer(write):
    rows = [("1/0", "#DIV/0!", "#DIV/0!"), ("1/1", "1", "#N/A")]
    assert score(write("a.jsonl", in_format("jsonl", rows))) == 50


def test_the_manuals_pattern_for_numbers():
    page = (pathlib.Path(__file__).parents[2] / "docs/text_metrics.md").read_text()
    extract = Extractor(re.search(r"^\| `(\(\?:.*?)` \|", page, re.MULTILINE)[1])
    right = {"-$15": "-15", "\N{MINUS SIGN}8": "-8", "$.75": "0.75", "64,": "64", "$-3": "-3"}
    right |= {"1,234.50.": "1234.5", "10-4": "4", "1e-3": "0.001", "so...5": "5"}
    rows = [extract({"target": t, "prediction": f"1 and {p} it is"}) for p, t in right.items()]
    found = Scorer(["numeric_accuracy", "pearson"]).score(rows)
    assert [found[tag].value for tag in ("numeric_accuracy", "invalid_numbers")] == [100, 0]
    wrong = {"1/2": "2", "1,5": "5", "0,125": "125"}
    rows = [extract({"target": t, "prediction": p}) for p, t in wrong.items()]
    assert Scorer("numeric_accuracy").score(rows)["invalid_answers"].value == 3


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_one_limit_on_a_row_in_every_format(write, suffix):
    def content(size):  # In a column that no template names.
        if suffix == "xlsx":  # openpyxl cuts a text where Excel does.
            return with_xml(in_format(suffix, [("long", 1, 1)]), "long", "x" * size)
        return in_format(suffix, [("x" * size, 1, 1)])

    assert score(write(f"a.{suffix}", content(format.ROW_LIMIT - 100))) == 100
    with pytest.raises(ValueError, match=rf"a\.{suffix}.*limit of 1,000,000 characters"):
        read(write(f"a.{suffix}", content(format.ROW_LIMIT + 1)))


@pytest.mark.parametrize(
    ("start", "piece", "records"),
    [('[\n{"a": "', "x", None), ('[\n{"a": [NaN', ",1234567", None), ('{\n"a": "', "x", "data[]")],
)
def test_a_huge_document_is_refused_before_its_end(write, start, piece, records):
    # The bad byte at the end is never reached.
    parts = [start.encode(), *[piece.encode() * (2**20 // len(piece))] * 14, b"\xff"]
    file = write("a.json.gz", b"".join(gzip.compress(part, 1) for part in parts))
    with pytest.raises(ValueError, match=r"a\.json\.gz, line 2: .*limit of 1,000,000"):
        read(file, records=records)


def test_a_long_document_of_short_rows_is_read(write, monkeypatch):
    monkeypatch.setattr(json_files, "_LONGEST_JSON_ROW", 1000)
    monkeypatch.setattr("t5x_metrics._src.data.files.lines._CHUNK", 7)
    rows = [{"targets": '[{\\"' * 60 + "\\", "predictions": "é"}] * 9
    file = write("a.json", json.dumps({"a": [{"b": rows}]}))
    for records in ("a[].b[]", "a[].b"):
        assert [pair.target for pair in read(file, records=records)] == [rows[0]["targets"]] * 9


@pytest.mark.parametrize("depth", [99, 100, 500, 100_000])
@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "\n%s"), ("a.json", "[\n%s]")])
def test_a_limit_on_nesting(write, depth, name, form):
    row = '{"targets": 1, "predictions": 1, "unused": %s}' % ("[" * depth + "]" * depth)
    file = write(name, form % row)
    if depth < format.DEPTH_LIMIT:
        assert score(file) == 100
        return
    with pytest.raises(ValueError, match=f"{name}, line 2: .*deeper than the limit of 100"):
        read(file)


def test_an_ods_file_has_the_same_limit(write):
    def ods(*rows):
        cell = '<table:table-cell office:value-type="string"><text:p>%s</text:p></table:table-cell>'
        table = "".join(f"<table:table-row>{cell * 2 % row}</table:table-row>" for row in rows)
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as file:
            file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            file.writestr("content.xml", f'<table:table table:name="a">{table}</table:table>')
        return write("a.ods", content.getvalue())

    half = "x" * (format.ROW_LIMIT // 2)
    assert score(ods(("targets", "predictions"), (half, half), (half, "y"))) == 50
    with pytest.raises(ValueError, match="Shorten its longest cell"):
        read(ods(("targets", "predictions"), (half * 3, "y")))


def test_a_cell_far_from_the_table_is_refused(write):
    content = in_format("xlsx", [("a", 1, 1), (None, None, 1)])
    content = with_xml(content, r'<row r="3"(.*?)r="C3"', r'<row r="1000000"\1r="XFD1000000"')
    with pytest.raises(ValueError, match=r"row 1000000: .*limit of 50,000,000 cells"):
        read(write("a.xlsx", content))


def test_a_second_pass_repeats_no_note(write, caplog):
    caplog.set_level(logging.INFO)
    read(write("a.csv", f"Title\n{HEAD}\n1,1.0\n"))
    assert len(caplog.messages) == len(set(caplog.messages)) == 3
