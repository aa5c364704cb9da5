"""Files that could be read as something that they are not."""

import pytest

from tests.data.test_formats import ALIGNED, name_of, pairs


@pytest.mark.parametrize("rows", ['",O\n",O', '"hi,O\n",O', '",O\nhi",O'])
def test_quotes_that_are_tokens_are_refused(write, rows):
    with pytest.raises(ValueError, match="line 3: quotes make one row of 2 lines"):
        pairs(write("a.csv", f"text,label\nsaid,O\n{rows}\nParis,LOC\n"))


@pytest.mark.parametrize("header", ["Text,Label", "label,text", '"TEXT"," label"'])
def test_a_second_header_in_any_spelling_is_refused(write, header):
    with pytest.raises(ValueError, match="line 3: this row repeats the header"):
        pairs(write("a.csv", f"text,label\na,0\n{header}\n1,b\n"))


def test_a_glob_reads_each_shard_by_its_own_header(write, tmp_path):
    write("dev-10.csv", "label,text\n1,c\n")
    write("dev-9.csv", "text,label\na,0\nb,0\n")
    write("other.csv", "text,label\nd,0\n")
    assert pairs(tmp_path / "dev-*.csv") == [("a", "0"), ("b", "0"), ("c", "1")]
    assert name_of(tmp_path / "dev-*.csv") == "dev"
    with pytest.raises(ValueError, match=r"dev-10.csv, line 2: the target '1'"):
        pairs(tmp_path / "dev-*.csv", labels={0: "no"})
    assert pairs(write("dev-[9].csv", "text,label\ne,0\n")) == [("e", "0")]
    write("dev-11.jsonl", "")
    with pytest.raises(ValueError, match="Choose one"):
        pairs(tmp_path / "dev-*")
    with pytest.raises(FileNotFoundError, match="no file that matches"):
        pairs(tmp_path / "test-*.csv")


def test_shards_in_a_list(write):
    files = [write("q1.txt", "a\n"), write("q2.txt", "b\n")]
    with pytest.raises(ValueError, match=r"No template reads .*q2.txt.* A list of files is a pair"):
        pairs(files, input_template="{inputs}", target_template=None)
    with pytest.raises(ValueError, match=r"named like shards.* 'part-\*.txt' reads shards"):
        pairs(files, **ALIGNED)
    assert pairs([files[0], write("answers.txt", "b\n")], **ALIGNED) == [("a", "b")]
    with pytest.raises(ValueError, match=r"is a pair .* 'part-\*.csv' reads shards"):
        pairs([write("a.csv", ""), write("b.csv", "")])


def test_empty_inputs_are_counted_behind_a_prefix(write, caplog):
    pairs(write("a.csv", "text,label\na,0\n,1\n ,0\n"), input_template="classify: {text}")
    assert "line 3: the first of 2 row(s) whose input is empty." in caplog.text


def test_one_empty_column_of_an_input_is_ordinary(write, caplog):
    pairs(write("a.csv", "text,more,label\na,,0\nb,c,1\n"), input_template="{text} {more}")
    assert not caplog.text


@pytest.mark.parametrize(("name", "message"), [("a.csv.gz", "Remove one"), ("b.csv.zst", "Unpack")])
def test_a_folder_reads_no_shard_twice_and_leaves_none_out(write, tmp_path, name, message):
    write("a.csv", "text,label\na,0\n")
    write(name, "")
    with pytest.raises(ValueError, match=message):
        pairs(tmp_path)


def test_boolean_labels_match_each_spelling(write):
    labels = {True: "yes", False: "no"}
    assert pairs(write("a.jsonl", '{"text": "a", "label": true}'), labels=labels) == [("a", "yes")]
    found = pairs(write("a.csv", "text,label\na,True\nb,FALSE\n"), labels=labels)
    assert found == [("a", "yes"), ("b", "no")]


@pytest.mark.parametrize("name", ["...csv", "..csv"])
def test_a_name_of_dots_gets_a_folder_of_its_own(write, name):
    assert set(name_of(write(name, ""))) == {"_"}
