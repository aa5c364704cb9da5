"""Metrics on targets that they cannot split into words."""

import importlib.util

import pytest
import sacrebleu

from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring.scorer import Scorer

CHINESE = ["今天天气很好，我们去公园。", "我用 Python 写了一个很小的程序。"]  # noqa: RUF001
JAPANESE = ["これはとてもおいしいです。", "わたしはコーヒーをのみます。"]
THAI = ["วันนี้อากาศดีมาก เราไปสวนสาธารณะ"]
SEGMENTED = ["今天 天气 很 好 。", "我们 去 公园 散步"]
SPACED = ["We went to 北京 by train.", "오늘 날씨가 정말 아주 좋다", "Сегодня очень хороший день"]


def score(name, targets, predictions):
    rows = [{"target": t, "prediction": p} for t, p in zip(targets, predictions, strict=True)]
    return Scorer(name).score(rows)[name].value


@pytest.mark.parametrize(
    ("name", "targets", "instead", "perfect"),
    [
        ("bleu", CHINESE, "bleu/zh", 100),
        ("bleu/13a", CHINESE, "bleu/zh", 100),
        ("bleu", JAPANESE, "bleu/char", 100),
        ("bleu/zh", JAPANESE, "bleu/char", 100),
        ("bleu/zh", THAI, "chrf", 100),
        ("bleu", CHINESE + 5 * SPACED, "bleu/zh", 100),
        ("wer", CHINESE, "cer", 0),
        ("wer", THAI, "cer", 0),
        ("wer", ["བཀྲ་ཤིས་བདེ་ལེགས་ཞུ་རྒྱུ་ཡིན།"], "cer", 0),
        ("squad_em", ["A", "B", "C", "A"], "accuracy", 100),
        ("squad_f1", ["+", "-"], "accuracy", 100),
        ("squad_f1", ["北京大学", "三年"], "rouge1", 100),
        ("bleu", ["yes", "no way"], "chrf", 100),
        ("rouge2", ["yes", "no way"], "chrf", 100),
        ("rougeL", ["👍", "+ -"], "chrf", 100),
    ],
)
def test_a_refusal_names_a_metric_that_fits(name, targets, instead, perfect):
    with pytest.raises(ValueError, match=f"`{name}`.*`{instead}`"):
        Scorer(name).check_targets(targets)
    Scorer(instead).check_targets(targets)
    assert score(instead, targets, targets) == pytest.approx(perfect)


@pytest.mark.parametrize(
    "targets",
    [
        SEGMENTED,
        SPACED,
        20 * SPACED + CHINESE,
        SPACED + CHINESE[:1],
        [*SPACED, "北京", "寿司"],
        3 * SEGMENTED + ["是的", "谢谢"],
        ["ประเทศไทย มี ประชากร ประมาณ เจ็ดสิบ ล้าน", "นักเรียน กำลัง เดินทาง ไป โรงเรียน"],
    ],
)
def test_words_that_are_set_apart_and_a_few_foreign_ones_are_ordinary(targets, caplog):
    Scorer(["bleu", "wer", "squad", "rouge"]).check_targets(targets)
    assert not caplog.messages


def test_unanswerable_questions_are_ordinary():
    Scorer("squad").check_targets(["", "", "Paris"])


def test_a_small_language_is_refused_where_it_is_a_slice():
    texts = {"en": SPACED[:1] * 200, "zh": CHINESE * 3}
    rows = [{"target": t, "columns": {"l": name}} for name, own in texts.items() for t in own]
    Scorer("bleu").check_rows(rows)
    Scorer("bleu/zh", slice_by="l").check_rows(rows)
    with pytest.raises(ValueError, match=r"slice 'l=zh'.* 6 of 6 .*`bleu/zh`"):
        Scorer("bleu", slice_by="l").check_rows(rows)


@pytest.mark.parametrize("tokenizer", ["zh", "13a", "intl", "char", "none"])
def test_bleu_with_a_tokeniser_is_sacrebleus(tokenizer):
    targets = [*CHINESE, "It's 5 o'clock, isn't it, my friend?"]
    predictions = ["今天天气不好。", CHINESE[1], "It's 5 o'clock, isn't it my friend ?"]
    expected = sacrebleu.corpus_bleu(predictions, [targets], tokenize=tokenizer).score
    assert 0 < expected < 100
    assert score(f"bleu/{tokenizer}", targets, predictions) == pytest.approx(expected)


def test_an_unknown_tokeniser_is_no_metric():
    assert table.find("bleu/ci95_low") is None
    with pytest.raises(ValueError, match="tokenisers are: none, zh"):
        Scorer("bleu/chinese")


@pytest.mark.skipif(importlib.util.find_spec("MeCab") is not None, reason="MeCab is installed.")
def test_a_missing_tokeniser_is_refused_before_training():
    with pytest.raises(ValueError, match=r"pip install sacrebleu\[ja\]"):
        Scorer("bleu/ja-mecab").check_targets(SEGMENTED)
