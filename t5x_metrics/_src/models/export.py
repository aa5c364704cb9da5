"""Writes a T5 as a Hugging Face folder."""

import json
import os
import pathlib
import tempfile
from typing import Any

import safetensors.numpy
import sentencepiece
from etils import epath

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.models.pretrained import (
    load_config,
    load_variables,
    pin,
    sentinel_count,
    vocabulary_file,
)
from t5x_metrics._src.models.t5.hugging_face import tensors_from_params


def export(
    checkpoint: epath.PathLike, output: epath.PathLike, vocabulary: epath.PathLike | None = None
) -> list[str]:
    """Writes the T5 at `checkpoint` for transformers' `from_pretrained`, and names the files.

    Args:
      checkpoint: any that `load_variables` takes.
      output: a new or empty local folder. It appears whole or not at all.
      vocabulary: a SentencePiece `.model` file or a checkpoint with one; by default its own.
        If it has none, no tokeniser is written.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export("google-t5/t5-small", folder)[:3]
    ['config.json', 'generation_config.json', 'model.safetensors']
    """
    if not is_local(output):
        raise ValueError(f"Export to a local folder, and then copy that to {output}.")
    folder = pathlib.Path(output).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{output} exists and is no empty folder. Export to a new one.")
    saved, _ = pin(checkpoint)
    config, pieces = load_config(saved), vocabulary_file(vocabulary or saved)
    if vocabulary and pieces is None:
        raise ValueError(f"There is no SentencePiece model at {vocabulary}. Check the path.")
    files, ids = {}, {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
    if pieces:
        files["spiece.model"] = pieces.read_bytes()
        tokenizer = sentencepiece.SentencePieceProcessor(model_proto=files["spiece.model"])
        settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": sentinel_count(len(tokenizer))}
        files["tokenizer_config.json"], ids["eos_token_id"] = _json(settings), tokenizer.eos_id()
    described = {"architectures": ["T5ForConditionalGeneration"], **config._to_json(), **ids}
    files |= {"config.json": _json(described), "generation_config.json": _json(ids)}
    tensors = tensors_from_params(load_variables(saved)["params"], config)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (partial := pathlib.Path(scratch, "model")).mkdir()
        for name, content in files.items():
            (partial / name).write_bytes(content)
        weights = partial / "model.safetensors"
        safetensors.numpy.save_file(tensors, weights, metadata={"format": "pt"})
        weights.chmod((partial / "config.json").stat().st_mode)  # Else only its owner reads it.
        os.replace(partial, folder)
    return sorted([*files, weights.name])


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
