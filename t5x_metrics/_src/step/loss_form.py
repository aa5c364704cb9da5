"""Finds whether a model returns its loss as a sum or as a mean, without compiling or running it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from t5x_metrics._src.base.batches import map_rows
from t5x_metrics._src.base.dtypes import as_float
from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.base.warn_once import warn_once
from t5x_metrics._src.metrics.losses import LossTerm
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.step.scaling import Place, Scaling
from t5x_metrics._src.step.scaling_trace import trace_scalings, value_at

ADVICE = (
    "Return the loss summed over examples, give its divisor as `loss_normalizer(batch)`, and put "
    "other losses, such as a penalty on the weights, into `AuxLosses`."
)


class LossOutputs(NamedTuple):
    """What the model returns for one batch."""

    loss: Any
    metrics: dict[str, Any]
    mutables: PyTree


class _Traced(NamedTuple):
    """The trace that was read, on a batch that is repeated `copies` times."""

    jaxpr: core.ClosedJaxpr
    copies: int
    scalings: list[Scaling]
    is_certain: bool  # It was compared with a larger one.


@dataclasses.dataclass(frozen=True)
class LossForm:
    """How a loss, and each `LossTerm` among its metrics, depends on the number of rows."""

    _traced: _Traced
    _outputs: LossOutputs  # Of `Scaling`s.
    _has_normalizer: bool

    @property
    def is_mean(self) -> bool:
        """Whether to weigh it as one. A model with a normaliser is taken at its word."""
        return self._traced.is_certain and self._outputs.loss.is_mean and not self._has_normalizer

    @property
    def divides_by_count(self) -> bool:
        """Whether its divisor comes from the batch's values, as the number of real tokens does."""
        return bool(self._outputs.loss.counts)

    def warn_of_doubt(self, model: Abilities, consequence: str) -> None:
        if doubt := self._doubt():
            warn_once(model, f"The loss of {model.name} {doubt}. {consequence} {ADVICE}")

    def _doubt(self) -> str | None:
        """Says why the loss of a whole cannot be made exactly from the losses of its parts."""
        loss = self._outputs.loss
        if self.divides_by_count and not (self.is_mean and self._place_of_count()):
            return "divides by a count from the batch, by which its parts cannot be weighed"
        if not self._traced.is_certain:
            if self._has_normalizer:
                return None
            return "cannot be traced at another batch size, so it is taken for a sum unchecked"
        if loss.is_mean and self._has_normalizer:
            return "is a mean already, and `loss_normalizer` divides it again"
        if self.divides_by_count:
            return None
        if loss.nonlinear or not (loss.has_degree(0) or loss.has_degree(1)):
            return "is neither a sum nor a mean over examples"
        return None

    def count(self, params: PyTree, batch: Batch, *others: PyTree) -> jax.Array | None:
        """The count that the loss divides by, given the model's arguments, if it can be found."""
        place = self._place_of_count()
        if place is None:
            return None
        copies = self._traced.copies
        repeated = map_rows(lambda x: jnp.concat([x] * copies), batch)
        count = value_at(place, self._traced.jaxpr, jax.tree.leaves((params, repeated, others)))
        return as_float(count).reshape(()) / copies

    def weigh_means(self, metrics: dict[str, Any], weight: Any) -> dict[str, Any]:
        """Multiplies each `LossTerm` that is a mean. One over nothing, perhaps NaN, adds zero."""

        def weigh(node: Any, scalings: Any) -> Any:
            if isinstance(node, LossTerm) and scalings.total.is_mean:
                return node.replace(total=jnp.where(weight == 0, 0, node.total * weight))
            return node

        return jax.tree.map(
            weigh, metrics, self._outputs.metrics, is_leaf=lambda node: isinstance(node, LossTerm)
        )

    def _place_of_count(self) -> Place | None:
        places = list(self._outputs.loss.counts)
        return places[0] if len(places) == 1 else None


def read_loss_form(
    forward: jax.stages.Wrapped,
    params: PyTree,
    batch: Batch,
    *others: PyTree,
    has_normalizer: bool,
) -> LossForm:
    """Reads the traces of `forward(params, batch, *others)`, which returns `LossOutputs`."""
    inputs = [
        *[Scaling(of_params=True)] * len(jax.tree.leaves(params)),
        *[Scaling(of_rows=bool(x.shape)) for x in jax.tree.leaves(batch)],
        *[Scaling()] * len(jax.tree.leaves(others)),
    ]
    own = forward.trace(params, batch, *others)
    structure = jax.tree.structure(own.out_info)

    def form_of(traced: _Traced) -> LossForm:
        return LossForm(traced, jax.tree.unflatten(structure, traced.scalings), has_normalizer)

    def trace(copies: int) -> core.ClosedJaxpr:
        if copies == 1:
            return own.jaxpr
        shapes = map_rows(
            lambda x: jax.ShapeDtypeStruct((copies * len(x), *x.shape[1:]), x.dtype), batch
        )
        return forward.trace(params, shapes, *others).jaxpr

    jaxpr = own.jaxpr
    alone = _Traced(jaxpr, 1, trace_scalings(jaxpr, jaxpr, inputs), is_certain=False)
    loss = alone.scalings[0]
    if has_normalizer and not (loss.rescaled or loss.counts):  # Spares the usual model a trace.
        return form_of(alone)
    return form_of(_compare_sizes(trace, inputs) or alone)


def _compare_sizes(
    trace: Callable[[int], core.ClosedJaxpr], inputs: list[Scaling]
) -> _Traced | None:
    # JAX leaves out a reshape or a broadcast that happens to change nothing, so try twice.
    for copies in (1, 2):
        try:
            small = trace(copies)
            scalings = trace_scalings(small, trace(2 * copies), inputs)
        except Exception:  # A model that is built for one batch size may raise anything.
            continue
        return _Traced(small, copies, scalings, is_certain=True)
    return None
