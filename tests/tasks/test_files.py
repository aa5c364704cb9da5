import csv
import io
import json

import pytest
import seqio

from t5x_metrics import tasks

ROWS = [("plain", "0"), ('she said "no", twice', "1"), ("two\nlines\tand a tab", "0"), ("é", "1")]


def pairs(path, **options):
    options = {"input_template": "{text}", "target_template": "{label}", **options}
    task = tasks.file_task(seqio.ByteVocabulary(), eval_file=path, **options)
    examples = task.get_dataset(None, "validation", shuffle=False).as_numpy_iterator()
    return [
        (e["inputs_pretokenized"].decode(), e["targets_pretokenized"].decode()) for e in examples
    ]


def delimited(header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *ROWS])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", delimited().encode()),
        ("a.CSV", delimited(lineterminator="\n\n").encode("utf-8-sig")),
        ("a.csv", delimited(delimiter=";").encode("utf-16")),
        ("a.csv", delimited(header=(" Text", "LABEL")).encode()),
        ("a.tsv", delimited(delimiter="\t").encode()),
        ("a.tsv", delimited(delimiter="\t", quoting=csv.QUOTE_ALL).encode()),
        (
            "a.jsonl",
            "\n\n".join(json.dumps({"text": t, "label": int(n)}) for t, n in ROWS).encode(),
        ),
    ],
    ids=["csv", "bom", "utf16", "header", "tsv", "tsv-all-quoted", "jsonl"],
)
def test_every_form_gives_the_same_examples(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert pairs(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    "texts",
    [['"opens', "between", 'closes"'], ['"whole"', "b"], ['"a" b', 'c "d'], ["x\u2028y", "z"]],
)
def test_quotes_in_a_raw_tsv_are_text(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("label\ttext\n" + "".join(f"0\t{text}\n" for text in texts))
    assert pairs(tmp_path / "a.tsv") == [(text, "0") for text in texts]


def test_templates_and_labels(tmp_path):
    (tmp_path / "a.csv").write_text("a.b c,label\n{label},1\n")
    options = {"input_template": "{{{a.b c}}}: {label}", "labels": {1: "yes"}}
    assert pairs(tmp_path / "a.csv", **options) == [("{{label}}: 1", "yes")]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", b"text,label\na,0\nb,c,1\n", {}, "line 3: 3 field"),
        ("a.csv", b'text,label\na,0\n"b,1\nc,0\n', {}, "line 3: .*Close each quoted field"),
        ("a.csv", b"text,label\n\xe9,0\n", {}, "line 2: this is not UTF-8"),
        ("a.csv", b"text,text\na,0\n", {}, "two columns are named 'text'"),
        ("a.csv", b"sentence,label\na,0\n", {}, r"'text', but there are \['sentence', 'label'\]"),
        ("a.csv", b"text,label\n", {}, "no examples"),
        ("a.csv", b"text,label\na,2\n", {"labels": {"0": "no"}}, "line 2: the target '2'"),
        ("a.csv", b"text,label\na,0\n", {"input_template": "text"}, "names no column"),
        ("a.csv", b"text,label\na,0\n", {"metrics": ["acuracy"]}, "metrics are: accuracy"),
        ("a.jsonl", b'{"text": "a", "label": 0}\n{"text"\n', {}, "line 2: not JSON"),
        ("a.jsonl", b'{"text": null, "label": 0}\n', {}, "line 1: 'text' is null"),
        ("a.xlsx", b"", {}, "Cannot tell the format"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, options, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        pairs(tmp_path / name, **options)
