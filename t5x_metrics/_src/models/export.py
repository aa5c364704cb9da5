"""Writes a model as a Hugging Face folder."""

import json
import os
import pathlib
import tempfile
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.data.vocabularies.loading import vocabulary_file, vocabulary_from
from t5x_metrics._src.models.checkpoints import (
    DESCRIPTION_FILE,
    open_checkpoint,
    require_vocabulary_file,
)
from t5x_metrics._src.models.export_vocabulary import vocabulary_files

_WEIGHTS = "model.safetensors"
_METADATA = {"format": "pt"}
_Files = dict[str, bytes]
_Tensors = dict[str, np.ndarray]


def export(
    checkpoint: epath.PathLike, output: epath.PathLike, vocabulary: epath.PathLike | None = None
) -> list[str]:
    """Writes the model at `checkpoint` for transformers' `from_pretrained`, and names the files.

    Args:
      checkpoint: any that `load_variables` takes.
      output: a new or empty folder. It appears whole or not at all; in a bucket, its
        `config.json` comes last.
      vocabulary: a SentencePiece `.model` file, a `tokenizer.json` or a checkpoint; by default
        its own. If it has none, no tokeniser is written.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export("google-t5/t5-small", folder)[:3]
    ['config.json', 'generation_config.json', 'model.safetensors']
    """
    folder = to_path(output)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{output} exists and is no empty folder. Export to a new one.")
    opened = open_checkpoint(checkpoint)
    family, config = opened.family(), opened.config()
    description = family.write_config(config)
    files: dict[str, bytes] = {}
    source = require_vocabulary_file(vocabulary) if vocabulary else vocabulary_file(opened.folder)
    if source is not None:
        tokens = vocabulary_from(source)
        files = vocabulary_files(tokens)
        description["eos_token_id"] = tokens.eos_id
    token_ids = {key: value for key, value in description.items() if key.endswith("_token_id")}
    files[DESCRIPTION_FILE] = _json(description)
    files["generation_config.json"] = _json(token_ids)
    tensors = family.tensors_from_params(opened.variables()["params"], config)
    if is_local(folder):
        _write_folder(pathlib.Path(folder).resolve(), files, tensors)
    else:
        _upload(folder, files, tensors)
    return sorted([*files, _WEIGHTS])


def _write_folder(folder: pathlib.Path, files: _Files, tensors: _Tensors) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = pathlib.Path(scratch, "model")
        partial.mkdir()
        for name, content in files.items():
            (partial / name).write_bytes(content)
        weights = partial / _WEIGHTS
        safetensors.numpy.save_file(tensors, weights, metadata=_METADATA)
        weights.chmod((partial / "config.json").stat().st_mode)  # Else only its owner reads it.
        os.replace(partial, folder)


def _upload(folder: epath.Path, files: _Files, tensors: _Tensors) -> None:
    """A bucket has no folder to rename, but without its description none loads as a model."""
    (folder / _WEIGHTS).write_bytes(safetensors.numpy.save(tensors, metadata=_METADATA))
    others = [name for name in files if name != DESCRIPTION_FILE]
    for name in [*others, DESCRIPTION_FILE]:
        (folder / name).write_bytes(files[name])


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
