"""What a family of models is. `families.FAMILIES` lists them."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from t5x_metrics._src.base.lazy_arrays import Array
from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.models.lora import Matrix

_logger = logging.getLogger(__name__)
Config = TypeVar("Config")
Description = Mapping[str, Any]  # The content of a Hugging Face `config.json`.
GENERATION = "generation_config"  # The key under which it has its `generation_config.json`.
Tensors = Mapping[str, Array]  # Those of its safetensors files, by name.


@dataclasses.dataclass(frozen=True)
class Family(Generic[Config]):
    """Links a model class to its checkpoints.

    Attributes:
      model: follows the `Model` protocol. It takes `config` and keeps it under that name, and
        takes the keywords that `pretrained.gin` binds.
      read_config: raises for a description that the model would not obey.
      write_config: its inverse, with `model_type` and whatever else transformers needs.
      params_from_tensors: raises for a missing tensor. It keeps them lazy: see `LazyArray`.
      tensors_from_params: its inverse.
      matrices: those that may get an adapter, if the config has a field `lora`.
      untied: the config of the same model with an output head of its own.
    """

    model: type
    read_config: Callable[[Description], Config]
    write_config: Callable[[Config], dict[str, Any]]
    params_from_tensors: Callable[[Tensors, Config], PyTree]
    tensors_from_params: Callable[[PyTree, Config], dict[str, np.ndarray]]
    matrices: Callable[[Config], Sequence[Matrix]] = lambda config: ()
    untied: Callable[[Config], Config] = lambda config: config


def check_unused(unused: Sequence[str], is_within: Callable[[str], bool]) -> None:
    """Refuses a further layer, a bias or a scale of quantised weights, and not another head."""
    if within := [name for name in unused if is_within(name)]:
        raise ValueError(
            f"The checkpoint has {len(within)} tensor(s) that its config.json does not call for, "
            f"such as {within[0]}, and would be another model without them. Use the config.json "
            "that was saved with it, or save it again without those."
        )
    if unused:
        _logger.info("Left out %d tensor(s) beside the model, such as %s.", len(unused), unused[0])
