"""A checkpoint's vocabulary, and whether a task's fits the model."""

import os
from typing import Any

import seqio
from etils import epath

from t5x_metrics._src.models.pretrained import sentinel_count, vocabulary_file


def load_vocabulary(checkpoint: epath.PathLike) -> seqio.SentencePieceVocabulary:
    """Returns the SentencePiece vocabulary of a checkpoint, or of a `.model` file.

    T5's 32,000 pieces get their 100 `<extra_id_N>` sentinels.

    >>> load_vocabulary("google-t5/t5-small").encode("Hello")
    [8774]
    """
    path = vocabulary_file(checkpoint)
    if path is None:
        raise ValueError(
            f"There is no SentencePiece model at {checkpoint}. Set VOCABULARY to a `.model` file, "
            "or to a checkpoint that has one, such as google-t5/t5-small."
        )
    plain = seqio.SentencePieceVocabulary(os.fspath(path))
    if 0 in (plain.unk_id, plain.eos_id):
        raise ValueError(
            f"{path} gives id 0 to a token, and batches take 0 for padding. Train the "
            "SentencePiece model with --pad_id=0 --eos_id=1 --unk_id=2 --bos_id=-1."
        )
    extra_ids = sentinel_count(plain.vocab_size)
    return seqio.SentencePieceVocabulary(os.fspath(path), extra_ids) if extra_ids else plain


def check_vocabulary(task: Any, model: Any) -> None:
    """Raises if a task's token ids would mean something else to the model."""
    rows = getattr(getattr(model, "config", None), "vocab_size", None)
    for feature, attribute in {
        "inputs": "input_vocabulary",
        "targets": "output_vocabulary",
    }.items():
        if feature not in task.output_features:
            continue
        theirs, ours = task.output_features[feature].vocabulary, getattr(model, attribute, None)
        if rows is not None and theirs.vocab_size > rows:
            raise ValueError(
                f"The {feature} of {task.name!r} have a vocabulary of {theirs.vocab_size} tokens, "
                f"but the model has room for {rows}. Use the model's vocabulary in the task."
            )
        if ours is not None and ours is not theirs and not _agree(ours, theirs):
            raise ValueError(
                f"The {feature} of {task.name!r} use another vocabulary than the model's. Build "
                "the task with the model's, which `tasks.load_vocabulary(checkpoint)` returns."
            )


def _agree(a: Any, b: Any) -> bool:
    """By a sample of ids, since one model file may lie at two paths or differ in sentinels."""
    size = min(a.vocab_size - a.extra_ids, b.vocab_size - b.extra_ids)
    return all(a.decode([i]) == b.decode([i]) for i in range(3, size, max(1, size // 64)))
