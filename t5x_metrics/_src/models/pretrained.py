"""Reads a model from a Hugging Face name, a folder in that format, one of our runs or T5X's."""

import json
import os
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from etils import epath
from huggingface_hub import errors as hub_errors

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.models.t5.config import T5Config
from t5x_metrics._src.models.t5.hugging_face import params_from_tensors
from t5x_metrics._src.models.t5.t5x_checkpoints import find_t5x_checkpoint
from t5x_metrics._src.runs.checkpoints import read_variables
from t5x_metrics._src.runs.folder import find_checkpoint

_RUN_SUBFOLDER = "model"
_CONFIG, _VOCABULARY = "config.json", "spiece.model"


def load_config(checkpoint: epath.PathLike) -> T5Config:
    """Returns the sizes of the T5 at `checkpoint`: a hub name, a folder, or a run of ours or T5X's.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "config.json").write_text('{"model_type": "t5", "d_ff": 64}')
    ...     load_config(folder).mlp_dim
    64
    """
    path = _find_file(checkpoint, _CONFIG)
    if (
        path is None
        and not find_checkpoint(checkpoint)
        and (t5xs := find_t5x_checkpoint(checkpoint))
    ):
        return t5xs.config()
    if path is None:
        raise ValueError(
            f"{checkpoint} does not describe a T5: it has no {_CONFIG}. Check the path, or bind "
            "MODEL to the model that was trained there."
        )
    return T5Config._from_json(json.loads(path.read_text()))


def load_variables(checkpoint: epath.PathLike) -> dict[str, Any]:
    """Returns `{"params": ...}` as NumPy arrays, with a run's mutable collections if it has any.

    A run may be of any model. Its folder means its latest checkpoint, and
    `<run>/checkpoints/<step>` that step.

    >>> load_variables("google-t5/t5-small")["params"]["token_embedder"]["embedding"].shape
    (32128, 512)
    """
    if saved := find_checkpoint(checkpoint):
        return read_variables(saved)
    if t5xs := find_t5x_checkpoint(checkpoint):
        return {"params": t5xs.params()}
    config = load_config(checkpoint)
    files = [_find_file(checkpoint, "model.safetensors")]
    if not files[0] and (index := _find_file(checkpoint, "model.safetensors.index.json")):
        shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
        files = [_find_file(checkpoint, shard) for shard in shards]
    tensors: dict[str, np.ndarray] = {}
    for file in files:
        if file is None:
            raise ValueError(
                f"{checkpoint} lacks model.safetensors or one of its shards. If it has only "
                "pytorch_model.bin, save it again with transformers' `save_pretrained`."
            )
        tensors |= _read_safetensors(file)
    return {"params": params_from_tensors(tensors, config)}


def pin(checkpoint: epath.PathLike) -> tuple[epath.PathLike, int]:
    """Returns one step's checkpoint, which a live run cannot change, and its step; else step 0."""
    if saved := find_checkpoint(checkpoint):
        return saved, int(saved.name)
    return find_t5x_checkpoint(checkpoint) or (checkpoint, 0)


def vocabulary_file(checkpoint: epath.PathLike) -> epath.Path | None:
    """Takes a checkpoint, or a SentencePiece `.model` file itself."""
    path = epath.Path(checkpoint)
    if path.suffix == ".model" and not path.is_dir():
        return path if path.exists() else None
    return _find_file(checkpoint, _VOCABULARY)


def sentinel_count(pieces: int) -> int:
    """T5's and mT5's vocabularies get 100 `<extra_id_N>` after their pieces."""
    return 100 if pieces in (32_000, 250_000) else 0


def description_files(config: T5Config, vocabulary: Any) -> dict[str, bytes]:
    """The files by which a run's folder says what model its checkpoints hold."""
    files = {_CONFIG: json.dumps(config._to_json(), indent=2).encode()}
    if hasattr(vocabulary, "sentencepiece_model_file"):
        files[_VOCABULARY] = vocabulary.sp_model
    return {f"{_RUN_SUBFOLDER}/{name}": content for name, content in files.items()}


def _read_safetensors(file: epath.Path) -> dict[str, np.ndarray]:
    if not is_local(file):
        raise ValueError(f"Safetensors are read from local files only. Copy {file.parent} here.")
    try:
        with safetensors.safe_open(os.fspath(file), "np") as opened:
            return {name: opened.get_tensor(name) for name in list(opened.keys())}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged or incomplete ({error}). Fetch it again.") from error


def _find_file(checkpoint: epath.PathLike, name: str) -> epath.Path | None:
    folder = epath.Path(checkpoint)
    if saved := find_checkpoint(folder):
        folder = saved.resolve().parent.parent / _RUN_SUBFOLDER
    elif not folder.exists():
        return _download(os.fspath(checkpoint), name)
    return folder / name if (folder / name).exists() else None


def _download(repository: str, name: str) -> epath.Path | None:
    try:
        return epath.Path(huggingface_hub.hf_hub_download(repository, name))
    except hub_errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The checkpoint {repository!r} is no folder here, and no model that Hugging Face "
            f"serves ({type(error).__name__}). Check the path or name, and the connection."
        ) from error
