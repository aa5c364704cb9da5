"""A LoRA run's adapters, merged into their base or in peft's format."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import flax.traverse_util
import numpy as np

from t5x_metrics._src.base.trees import PyTree, by_name
from t5x_metrics._src.models import hub
from t5x_metrics._src.models.family import Family
from t5x_metrics._src.models.lora import ADAPTERS, FACTOR_A, FACTOR_B, Lora, Matrix


def merged(params: PyTree, config: Any, family: Family[Any]) -> tuple[PyTree, Any]:
    """Returns a plain model's parameters and config. A tied head with an adapter is untied.

    All is in float32, since bfloat16 would round much of what the adapters add away.
    """
    lora: Lora = config.lora
    flat = {name: np.asarray(x, np.float32) for name, x in by_name(params).items()}
    for matrix in lora.choose(family.matrices(config)):
        a, b = (flat.pop(f"{matrix.name}/{factor}") for factor in (FACTOR_A, FACTOR_B))
        name = f"{matrix.name}/kernel"
        if matrix.tied_to:
            flat[name] = matrix.input_scale * (flat[matrix.tied_to].T + lora.scale * a @ b)
            config = family.untied(config)
        else:
            flat[name] = flat[name] + lora.scale * a @ b
    return flax.traverse_util.unflatten_dict(flat, sep="/"), dataclasses.replace(config, lora=None)


def peft_tensors(stored: PyTree, chosen: Sequence[Matrix]) -> dict[str, np.ndarray]:
    """Takes the parameters that a checkpoint holds itself."""
    flat = by_name(stored)
    if others := [name for name in flat if not re.search(ADAPTERS, name)]:
        raise ValueError(
            f"Besides its adapters, the run has parameters that its base has not, such as "
            f"{others[0]}. An adapter would leave them out: export the merged model."
        )
    tensors = {}
    for matrix in chosen:
        for ours, theirs in ((FACTOR_A, "lora_A"), (FACTOR_B, "lora_B")):
            factor = flat[f"{matrix.name}/{ours}"]
            layers = factor.reshape(-1, *factor.shape[-2:])
            for module, layer in zip(matrix.modules, layers, strict=True):
                name = f"base_model.model.{module}.{theirs}.weight"
                tensors[name] = np.ascontiguousarray(layer.T)
    return tensors


def peft_config(
    lora: Lora, matrices: Sequence[Matrix], place: str | None, architecture: str
) -> dict[str, Any]:
    """`place` is the base's, and `architecture` transformers' class for it."""
    name, revision = place, None
    if place and hub.is_pinned(place):
        name, _, revision = place.partition("@")
    is_seq2seq = architecture.endswith("ForConditionalGeneration")
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules(lora.choose(matrices), matrices),
        "fan_in_fan_out": architecture.startswith("GPT2"),  # Its weights are [in, out].
        "inference_mode": True,
    }


def _target_modules(chosen: Sequence[Matrix], matrices: Sequence[Matrix]) -> list[str]:
    """A name's last part, as is usual, unless that would name a module without an adapter too."""

    def last_part(module: str) -> str:
        return module.rpartition(".")[2]

    spared = {last_part(matrix.modules[0]) for matrix in matrices if matrix not in chosen}
    modules = [module for matrix in chosen for module in matrix.modules]
    return sorted({name if last_part(name) in spared else last_part(name) for name in modules})
