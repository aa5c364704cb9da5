"""One compiled call of a model, which gives all that an evaluation needs of a batch."""

import functools
import hashlib
import inspect
import logging
from collections.abc import Callable, Collection
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.models.abilities import Abilities, BatchMethod
from t5x_metrics._src.sharding.placement import Placement
from t5x_metrics._src.step.state import TrainState

_logger = logging.getLogger(__name__)
# What can be asked for. "aux" comes with "prediction", and "intermediates" with "score".
Outputs = dict[str, PyTree]
_PREDICTED, _SCORED = {"prediction", "aux"}, {"score", "intermediates", "tokens"}


class ModelPass:
    """Computes the `needs` alone, and shares the encoder's work if the model can.

    Args:
      model: it is checked at once against the needs.
      needs: of "prediction", "aux", "score", "intermediates" and "tokens", which is
        what `score_tokens` returns.
      placement: that of the parameters.
      decode_length: of a prediction. T5X's decoders take none, and decode into their rows.
    """

    def __init__(
        self, model: Abilities, needs: Collection[str], placement: Placement, decode_length: int
    ) -> None:
        self.model, self.placement = model, placement
        self._needs, self._decode_length = set(needs), decode_length
        self.predicts = bool(self._needs & _PREDICTED)
        self.scores = bool(self._needs & _SCORED)
        _require_methods(model, self._needs)
        self._has_run = False
        self._jitted = jax.jit(self._compute, out_shardings=placement.replicated)

    def dispatch(
        self, state: TrainState, batch: Batch, numbers: np.ndarray
    ) -> tuple[jax.Array, Outputs]:
        """Takes this process's rows. Without waiting, returns the numbers and outputs of all."""
        if not self._has_run:
            self._has_run = True
            _logger.info("Compiling the model for its examples.")
        arguments = self._arguments(state, batch, numbers)
        with self.placement.tracing():
            return self._jitted(*arguments)

    def program_digest(self, state: TrainState, batch: Batch, numbers: np.ndarray) -> str:
        """Differs if the model's code or any of its settings would compute something else."""
        arguments = self._arguments(state, batch, numbers)
        with self.placement.tracing():
            program = self._jitted.lower(*arguments).as_text()
        return hashlib.sha256(program.encode()).hexdigest()

    def _arguments(self, state: TrainState, batch: Batch, numbers: np.ndarray) -> tuple[Any, ...]:
        placed = self.placement.shard_batch((batch, numbers.astype(np.int32)))
        return state.params, state.flax_mutables, *placed

    def _compute(
        self, params: PyTree, mutables: PyTree, batch: Batch, numbers: jax.Array
    ) -> tuple[jax.Array, Outputs]:
        def call(method: BatchMethod, *arguments: Any, **required: Any) -> Any:
            offered = {"flax_mutables": mutables, "example_ids": numbers}
            if self.model.is_decoder_only:
                offered["length"] = self._decode_length
            taken = inspect.signature(method).parameters
            keywords = {name: value for name, value in offered.items() if name in taken}
            return method(params, *arguments, **keywords, **required)

        model, needs = self.model, self._needs
        both = model.predict_and_score_batch
        if both and self.predicts and self.scores and "intermediates" not in needs:
            tokens, aux, scores = call(both, batch, self._decode_length)
            outputs = {"prediction": tokens, "aux": aux, "score": scores}
        else:
            outputs = {}
            if self.predicts:
                outputs |= self._predict(call, _with_room(batch, self._decode_length))
            if self.scores:
                outputs |= self._score(call, batch)
        if "aux" not in needs:
            outputs.pop("aux", None)
        return numbers, outputs

    def _predict(self, call: Callable[..., Any], batch: Batch) -> Outputs:
        plain, with_aux = self.model.predict_batch, self.model.predict_batch_with_aux
        if plain and "aux" not in self._needs:
            return {"prediction": call(plain, batch)}
        tokens, aux = call(with_aux, batch)
        if self.model.aux_is_apart:
            tokens = call(plain, batch)
        return {"prediction": tokens, "aux": aux}

    def _score(self, call: Callable[..., Any], batch: Batch) -> Outputs:
        if "tokens" in self._needs:
            return {"tokens": call(self.model.score_tokens, batch)}
        if "intermediates" not in self._needs:
            return {"score": call(self.model.score_batch, batch)}
        scores, intermediates = call(self.model.score_batch, batch, return_intermediates=True)
        return {"score": scores, "intermediates": intermediates}


class Passes(Protocol):
    """Makes the passes of one model on one mesh, and may give the same one again."""

    def __call__(self, needs: frozenset[str], /, *, decode_length: int) -> ModelPass: ...


def shared_passes(model: Abilities, placement: Placement) -> Passes:
    return functools.cache(functools.partial(ModelPass, model, placement=placement))


def _require_methods(model: Abilities, needs: Collection[str]) -> None:
    score = model.score_batch
    if "aux" in needs and not model.predict_batch_with_aux:
        raise _lacks(model, "predict_batch_with_aux")
    if "prediction" in needs and not (model.predict_batch or model.predict_batch_with_aux):
        raise _lacks(model, "predict_batch")
    if "intermediates" in needs and not (
        score and "return_intermediates" in inspect.signature(score).parameters
    ):
        raise _lacks(model, "score_batch(return_intermediates=True)")
    if "score" in needs and not score:
        raise _lacks(model, "score_batch")
    if "tokens" in needs and not model.score_tokens:
        raise _lacks(model, "score_tokens")


def _lacks(model: Abilities, method: str) -> ValueError:
    return ValueError(
        f"The task's metrics need `{method}`, which {model.name} does not offer. Add it, or drop "
        "the metric."
    )


def _with_room(batch: Batch, length: int) -> Batch:
    """As in T5X, an encoder-decoder takes the length to decode from its decoder's features."""
    if "encoder_input_tokens" not in batch:
        return batch
    resized = dict(batch)
    for name, array in batch.items():
        if name.startswith("decoder_") and array.ndim == 2:
            missing = max(0, length - array.shape[1])
            resized[name] = jnp.pad(array[:, :length], [(0, 0), (0, missing)])
    return resized
