"""Reads the parameters of a checkpoint that T5X saved, in either of its formats, without T5X."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.serialization
import flax.traverse_util
import numpy as np
from etils import epath

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.models.t5.config import T5Config

_note_once = functools.cache(logging.getLogger(__name__).info)


class SavedStep(NamedTuple):
    """A step's folder: `<step>/state` by Orbax, or the older `checkpoint_<step>/checkpoint`."""

    folder: epath.Path
    step: int


class _Params(NamedTuple):
    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[], dict[str, Any]]


def find_step(folder: epath.Path) -> SavedStep | None:
    """Takes one step's folder, or a model directory for its latest."""
    if not folder.is_dir():
        return None
    inside = filter(None, map(_as_step, folder.iterdir()))
    return _as_step(folder) or max(inside, key=lambda found: found.step, default=None)


def read_config(step_folder: epath.PathLike) -> T5Config:
    """T5X stores no sizes, so they are read off the parameters."""
    folder = to_path(step_folder)
    shapes = _open(folder).shapes
    try:
        config = _config_of(shapes)
    except KeyError as error:
        raise ValueError(
            f"{folder} is not a T5 as in T5X's `examples/t5`: it has no parameter {error}. To use "
            "another network, bind MODEL to it."
        ) from error
    gin = folder.parent / "config.gin"
    text = gin.read_text() if gin.exists() else ""
    if bound := re.search(r"T5Config\.mlp_activations = [\\\s]*[(\[](.*?)[)\]]", text):
        names = tuple(re.findall(r"\w+", bound[1].replace("swish", "silu")))
        return dataclasses.replace(config, mlp_activations=names)
    _note_once(f"{folder} is taken to have {config.mlp_activations} activations.")
    return config


def read_params(step_folder: epath.PathLike) -> dict[str, Any]:
    return _open(to_path(step_folder)).read()


def _as_step(folder: epath.Path) -> SavedStep | None:
    number = re.fullmatch(r"(?:checkpoint_)?(\d+)", folder.name)
    if number and ((folder / "checkpoint").exists() or (folder / "state").is_dir()):
        return SavedStep(folder, int(number[1]))
    return None


def _open(step_folder: epath.Path) -> _Params:
    folder = step_folder.resolve()
    return _open_orbax(folder / "state") if (folder / "state").is_dir() else _open_legacy(folder)


def _open_orbax(state: epath.Path) -> _Params:
    import orbax.checkpoint as ocp

    checkpointer = ocp.PyTreeCheckpointer()
    stored = checkpointer.metadata(state).item_metadata.tree  # type: ignore[union-attr]
    if "target" not in stored:
        raise ValueError(
            f"{state} is an Orbax checkpoint, but neither T5X's nor a whole one of ours."
        )
    shapes = {
        k: x.shape for k, x in flax.traverse_util.flatten_dict(stored["target"], sep="/").items()
    }
    as_numpy = dict.fromkeys(shapes, ocp.RestoreArgs(restore_type=np.ndarray))
    wanted = {"target": flax.traverse_util.unflatten_dict(as_numpy, sep="/")}
    args = ocp.args.PyTreeRestore(wanted, restore_args=wanted, partial_restore=True)
    return _Params(shapes, lambda: checkpointer.restore(state, args=args)["target"])


def _open_legacy(folder: epath.Path) -> _Params:
    """The index holds small arrays itself, and for the others a zarr folder's description."""
    index: Any = flax.serialization.msgpack_restore((folder / "checkpoint").read_bytes())
    if "target" not in index.get("optimizer", {}):
        raise ValueError(f"{folder} is in a format of T5X's that is too old. Save it again in T5X.")
    arrays = flax.traverse_util.flatten_dict(
        index["optimizer"]["target"], is_leaf=lambda _, node: "kvstore" in node, sep="/"
    )
    shapes = {
        name: tuple(x["metadata"]["shape"]) if isinstance(x, Mapping) else x.shape
        for name, x in arrays.items()
    }
    return _Params(shapes, functools.partial(_read_legacy, folder, arrays))


def _read_legacy(folder: epath.Path, arrays: Mapping[str, Any]) -> dict[str, Any]:
    import tensorstore

    def read(name: str) -> np.ndarray:
        # By name: the stored description holds the place where it was first written.
        path = os.fspath(folder / f"target.{name.replace('/', '.')}")
        store = {"driver": "file", "path": f"{path}/"} if is_local(folder) else f"{path}/"
        array = tensorstore.open({"driver": "zarr", "kvstore": store}).result().read().result()
        # Early T5X stored bfloat16 as its bits.
        return array.view(tensorstore.bfloat16.numpy_dtype) if array.dtype == np.uint16 else array

    values = {name: read(name) if isinstance(x, Mapping) else x for name, x in arrays.items()}
    return flax.traverse_util.unflatten_dict(values, sep="/")


def _config_of(shapes: Mapping[str, tuple[int, ...]]) -> T5Config:
    vocab_size, emb_dim = shapes["token_embedder/embedding"]
    num_heads, num_buckets = shapes["encoder/relpos_bias/rel_embedding"]
    is_gated = "encoder/layers_0/mlp/wi_0/kernel" in shapes
    layers = {tuple(name.split("/")[:2]) for name in shapes if "/layers_" in name}
    return T5Config(
        vocab_size=vocab_size,
        emb_dim=emb_dim,
        num_heads=num_heads,
        head_dim=shapes["encoder/layers_0/attention/query/kernel"][1] // num_heads,
        mlp_dim=shapes["encoder/layers_0/mlp/wo/kernel"][0],
        num_encoder_layers=sum(side == "encoder" for side, _ in layers),
        num_decoder_layers=sum(side == "decoder" for side, _ in layers),
        mlp_activations=("gelu", "linear") if is_gated else ("relu",),
        logits_via_embedding="decoder/logits_dense/kernel" not in shapes,
        num_buckets=num_buckets,
    )
