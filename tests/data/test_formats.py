import csv
import gzip
import io
import json
import logging
import random

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.spec import AbstractBufferedFile

from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.data.files.pairs import PairReader
from t5x_metrics._src.data.files.tables import Table, task_name
from t5x_metrics._src.interop.gin.files import flag_to_binding

ROWS = [("plain", "0"), ('she said "no", twice', "1"), ("two\nlines\tand a tab", "0"), ("é", "1")]
NAMES = {"columns": ["text", "label"]}
ALIGNED = {"input_template": "{inputs}", "target_template": "{targets}"}


def name_of(file):
    return task_name(Table(file).stem)


def pairs(file, input_template="{text}", target_template="{label}", **options):
    reader = PairReader(input_template, target_template, **options)
    table = reader.open(file)
    reader.check_tables([table])
    return [(pair.input, pair.target) for pair in reader.read(table)]


def delimited(header=("text", "label"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def parquet(**columns):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, row_group_size=3)
    return content.getvalue()


JSONL = "\n\n".join(json.dumps({"text": text, "Label": int(label)}) for text, label in ROWS)
PARQUET = parquet(other=[[1]] * 4, Text=[text for text, _ in ROWS], label=[0, 1, 0, 1])
FORMS = {
    "plain.csv": delimited(),
    "mark-and-blank-lines.CSV": delimited(lineterminator="\n\n").encode("utf-8-sig"),
    "empty-rows.csv": delimited(rows=[("", ""), *ROWS, (" ", "")]),
    "crlf-in-quotes.csv": delimited(lineterminator="\n").replace("\n", "\r\n"),
    "doubled-cr.csv": delimited(lineterminator="\r\r\n"),
    "cr.csv": delimited().replace("\r\n", "\r"),
    "semicolons.csv": delimited(delimiter=";").encode("utf-16"),
    "no-mark.csv": delimited().encode("utf-16-be"),
    "names.csv": delimited(header=(" Text:", "LA\nBEL")),
    "title.csv": 'Screens of 5" and up\n\n,\n' + delimited(),
    "excel-hint.csv": "sep=;\nText of reviews;\n" + delimited(delimiter=";"),
    "index.csv": delimited(("", "text", "label"), [(i, *row) for i, row in enumerate(ROWS)]),
    "pandas.tsv": delimited(delimiter="\t"),
    "title.tsv": '"A title\n' + delimited(delimiter="\t"),
    "all-quoted.tsv": delimited(delimiter="\t", quoting=csv.QUOTE_ALL),
    "packed.tsv.gz": gzip.compress(delimited(delimiter="\t").encode("utf-16")),
    "unpacked.csv.gz": delimited(),
    "plain.jsonl": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode("utf-8-sig")),
    "plain.parquet": PARQUET,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples(write, name, caplog):
    file = write(name, FORMS[name])
    assert pairs(file) == ROWS
    assert name_of(file) == name.partition(".")[0].replace("-", "_")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", ["cr.csv", "packed.tsv.gz", "plain.parquet"])
def test_the_file_objects_of_buckets_work(write, name, monkeypatch):
    path = write(name, FORMS[name])

    def open_as_an_object(self, mode):  # Every bucket's client derives its files from this class.
        return AbstractBufferedFile(fsspec.filesystem("file"), str(self), mode)

    monkeypatch.setattr(type(to_path(path)), "open", open_as_an_object)
    assert pairs(path) == ROWS


@pytest.mark.parametrize(
    ("name", "header", "separator"),
    [("a.csv", None, ","), ("a.csv", None, ";"), ("a.tsv", None, "\t"), ("a.csv", True, ",")],
)
def test_columns_stand_in_for_a_header(write, name, header, separator):
    content = delimited(header and ("Text", "Label"), delimiter=separator)
    assert pairs(write(name, content), **NAMES) == ROWS


@pytest.mark.parametrize(
    "texts",
    [
        ['"opens', "between", 'closes"'],
        ['"a ""b"""', 'c "d'],
        ['"whole"', '"a" b', 'c "d'],
        ['"never closed', *["x" * 999] * 1100],
        ["x\u2028y", "z\rz"],
    ],
)
def test_quotes_in_a_raw_tsv_are_text(write, texts, caplog):
    path = write("a.tsv", "label\ttext\n" + "".join(f"0\t{text}\n" for text in texts))
    assert pairs(path) == [(text, "0") for text in texts]
    assert not caplog.text


def test_quotes_in_a_tsv_that_read_well_either_way(write):
    content = 'label\ttext\n0\tb\n1\t"as Excel, too, writes it"\n'
    with pytest.raises(ValueError, match="line 3: quotes enclose a field"):
        pairs(write("a.tsv", content))
    assert pairs(write("a.csv", content))[1][0] == "as Excel, too, writes it"
    assert pairs(write("a.tsv", content.replace('"', '"""')))[1][0] == '"as Excel, too, writes it"'


@pytest.mark.parametrize("is_raw", [True, False])
def test_random_tsv_files_read_back(write, is_raw):
    draw = random.Random(0)
    letters = 'ab ,""' if is_raw else 'ab ,""\t\n'
    for _ in range(40):
        rows = [["".join(draw.choices(letters, k=3)) for _ in "ab"] + ["0"] for _ in range(12)]
        lines = ["\t".join(row) + "\n" for row in rows] if is_raw else []
        content = delimited(("a", "b", "label"), [] if is_raw else rows, delimiter="\t")
        found = pairs(write("a.tsv", content + "".join(lines)), input_template="{a}|{b}")
        assert found == [(f"{a}|{b}", "0") for a, b, _ in rows]


def test_pasted_prose_may_end_in_a_line_break(write):
    assert pairs(write("a.csv", 'text,label\n"a, b\n",0\n')) == [("a, b\n", "0")]


def test_a_pair_of_files_stays_aligned(write):
    inputs = ["a\u2028b\x85c", "", "d\fe\rf\r\rg\r\rh", "", "last"]
    targets = ["eins", "zwei", "", "", '"fünf']
    files = [
        write("news.en", "\r\n".join(inputs).encode("utf-16")),
        write("news.de.gz", gzip.compress("\n".join([*targets, ""]).encode())),
    ]
    assert name_of(files) == "news"
    found = pairs(files, input_template="{inputs}", target_template=["{targets}", ""])
    assert found == list(zip(inputs, targets, strict=True))
    with pytest.raises(ValueError, match="line 3: the target is empty"):
        pairs(files, **ALIGNED)


def test_a_pair_of_other_lengths_or_of_tables_is_refused(write):
    short, long = write("a.en", "a\n"), write("a.de", "a\n\nc\n")
    for files in ([short, long], [long, short]):
        with pytest.raises(ValueError, match=r"a.de, line 2: .* 3 lines, but .*a.en has 1"):
            pairs(files, **ALIGNED)
    for files in ([write("1.csv", "a"), write("2.csv", "a")], [short]):
        with pytest.raises(ValueError, match="pair of line-aligned text files"):
            pairs(files, **ALIGNED)


def test_a_text_file_without_targets(write, caplog):
    file = write("a.txt", "a\tb\n\nc\n")
    texts = pairs(file, input_template="{inputs}", target_template=None)
    assert texts == [("a\tb", ""), ("", ""), ("c", "")]
    assert caplog.messages == [f"{file}, line 2: the first of 1 row(s) whose input is empty."]


def test_a_pair_on_the_command_line(monkeypatch):
    monkeypatch.setenv("HOME", "/h")
    assert flag_to_binding("EVAL_FILE", '["~/a.en","a.de"]') == "EVAL_FILE = ['/h/a.en', 'a.de']"
    assert flag_to_binding("EVAL_FILE", "[old] a.csv") == "EVAL_FILE = '[old] a.csv'"
    with pytest.raises(ValueError, match="lack their quotes"):
        flag_to_binding("EVAL_FILE", "[a.en,a.de]")


def test_templates_and_labels(write):
    options = {"input_template": "{{{a.b c}}}: {label}", "labels": {1: "yes"}}
    assert pairs(write("a.csv", "a.b c,label\n{label},1\n"), **options) == [("{{label}}: 1", "yes")]


def test_parquet_values_read_as_they_would_be_typed(write):
    content = parquet(text=[b"bytes"], label=pa.array([3.8], pa.float32()), flag=[True])
    assert pairs(write("a.parquet", content), input_template="{text} {flag}") == [
        ("bytes true", "3.8")
    ]


def test_a_row_at_the_limit_is_read_whole(write):
    text = "é" * 999_998
    assert pairs(write("a.csv", f"text,label\n{text},0\n")) == [(text, "0")]


HEAD, LONG = "text,label\n", "x" * 1_000_001
BAD_FILES = [
    ("a.csv", HEAD + "a,0\nb,c,1\n", {}, "line 3: 3 field"),
    ("a.tsv", 'text\tlabel\n"a\nb"\t0\nc\n', {}, "line 4: 1 field"),
    ("a.csv", HEAD + 'a,0\n"b,1\nc,0\n', {}, "line 3: .*Close each quoted field"),
    ("a.csv", HEAD + "a\rb,0\n", {}, "line 2: a field has a carriage return"),
    ("a.csv", b"text,label\n\xe9,0\n", {}, "line 2: this is not UTF-8"),
    ("a.csv", HEAD + "a,0\n\0\0\0", {}, "line 3: a NUL byte"),
    ("a.csv", "text,text\na,0\n", {}, "line 1: two columns are named 'text'"),
    ("a.csv", "A title\nsentence,label\n", {}, r"line 2: .*there are \['sentence', 'label'\]"),
    ("a.csv", "a,0\nb,1\n", {}, "line 1: .*no header, name its columns in COLUMNS"),
    ("a.csv", "a,0\n" + HEAD + "b,1\n", {}, "line 1: this may be a title or a row"),
    ("a.csv", (HEAD + "a,0\n\ufeff") * 2, {}, "line 3: this row repeats the header"),
    ("a.csv", "sentence,label\nfine,1\n", NAMES, "line 1: this may be a header or a row"),
    ("a.csv", "sentence,y\na,1\nb,0\nc,1\n", NAMES, "line 1: .*This may be a header"),
    ("a.csv", HEAD + '"a b,pos\nc, d,neg\n5 inch",neg\n', {}, "line 2: .* one row of 3 lines"),
    ("a.csv", HEAD + ",0\n,1\n", {}, "every input is empty"),
    ("a.csv", "a, b;0\n", NAMES, "line 1: any of .* may separate"),
    ("a.csv", "a,0\nb\n", NAMES, "line 2: 1 field.*COLUMNS has 2"),
    ("a.csv", "a,0\n", {"columns": "text,label"}, "COLUMNS must be a list"),
    ("a.jsonl", JSONL, NAMES, "COLUMNS applies to TSV and CSV"),
    ("a.csv", HEAD, {}, "no examples"),
    ("a.csv", HEAD + "a,2\n", {"labels": {"0": "no"}}, "line 2: the target '2'"),
    ("a.csv", HEAD + "a,0\n", {"input_template": "text"}, "names no column"),
    ("a.csv.gz", gzip.compress(delimited().encode())[:-9], {}, "cut short or damaged"),
    # The bad byte at the end is never reached.
    ("a.csv", (HEAD + LONG * 3).encode() + b"\xff", {}, "line 2: .*limit of 1,000,000"),
    ("a.csv", HEAD + '"' + ("x" * 999 + "\n") * 1100, {}, "line 2: .*limit.*open quote"),
    ("a.parquet", parquet(text=["a", LONG], label=[0, 1]), {}, "row 2: .*limit"),
    ("a.parquet", parquet(text=["a", "b"], label=[0.5, None]), {}, "row 2: 'label' is NaN"),
    ("a.parquet", parquet(text=["a"], y=[0]), {}, r"row 1: .*there are \['text', 'y'\]"),
    ("a.parquet", PARQUET[:-9], {}, "cannot be read as Parquet"),
    ("a.jsonl", '{"text": "a", "label": 0}\n{"text"\n', {}, "line 2: not JSON"),
    ("a.jsonl", '{"text": null, "label": 0}\n', {}, "line 1: 'text' is null"),
    ("a.jsonl", '{"text": "\\ud83d", "label": 0}\n', {}, "line 1: .*half of a character"),
    ("a.xlsx", "", {}, "cannot be read as a workbook"),
    ("a.pdf", "", {}, "Cannot tell the format"),
]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"), BAD_FILES, ids=[case[3] for case in BAD_FILES]
)
def test_a_bad_file_is_named_with_its_line(write, name, content, options, message):
    with pytest.raises(ValueError, match=message):
        pairs(write(name, content), **options)


def test_a_space_after_each_comma(write):
    file = write("spaced.csv", '"text", "label"\n"good, very", "pos"\n')
    assert pairs(file) == [("good, very", "pos")]
