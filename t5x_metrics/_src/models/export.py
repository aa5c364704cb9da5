"""Writes a model as a Hugging Face folder."""

import json
import os
import pathlib
import tempfile
from typing import Any

import safetensors.numpy
from etils import epath

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.data.vocabularies.loading import vocabulary_file, vocabulary_from
from t5x_metrics._src.models.checkpoints import (
    DESCRIPTION_FILE,
    open_checkpoint,
    require_vocabulary_file,
)
from t5x_metrics._src.models.export_vocabulary import vocabulary_files


def export(
    checkpoint: epath.PathLike, output: epath.PathLike, vocabulary: epath.PathLike | None = None
) -> list[str]:
    """Writes the model at `checkpoint` for transformers' `from_pretrained`, and names the files.

    Args:
      checkpoint: any that `load_variables` takes.
      output: a new or empty local folder. It appears whole or not at all.
      vocabulary: a SentencePiece `.model` file, a `tokenizer.json` or a checkpoint; by default
        its own. If it has none, no tokeniser is written.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export("google-t5/t5-small", folder)[:3]
    ['config.json', 'generation_config.json', 'model.safetensors']
    """
    if not is_local(output):
        raise ValueError(f"Export to a local folder, and then copy that to {output}.")
    folder = pathlib.Path(output).resolve()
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

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = pathlib.Path(scratch, "model")
        partial.mkdir()
        for name, content in files.items():
            (partial / name).write_bytes(content)
        weights = partial / "model.safetensors"
        safetensors.numpy.save_file(tensors, weights, metadata={"format": "pt"})
        weights.chmod((partial / "config.json").stat().st_mode)  # Else only its owner reads it.
        os.replace(partial, folder)
    return sorted([*files, weights.name])


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
