"""The model protocol for a Flax NNX module."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import flax.traverse_util
import jax
import jax.numpy as jnp
from flax import nnx

from t5x_metrics._src.base.trees import Batch, PyTree, by_name
from t5x_metrics._src.models.sown import mark_sown

_PARAMS, _STATE = "params", "state"  # Collections. The second has all but parameters and RNGs.


class _HasVariables(Protocol):
    """A train state."""

    @property
    def params(self) -> PyTree: ...

    @property
    def flax_mutables(self) -> Mapping[str, PyTree]: ...


class _Array(NamedTuple):
    """One array of a module."""

    name: str  # With its collection, as in `params/linear/kernel`.
    value: Any
    owner: Any  # Its `nnx.Variable`, if it has one.


class _Call(NamedTuple):
    """What the trainer gives a model's method, besides the rows."""

    params: PyTree
    mutables: Mapping[str, PyTree] | None
    step: jax.typing.ArrayLike
    rng: jax.Array | None
    training: bool
    example_ids: jax.Array | None


class NnxModel:
    """Trains an NNX module, with its state, RNG streams and partitioning.

    Each `nnx.Param` is a parameter, named like `layers/0/kernel`. Other variables, such as
    BatchNorm's statistics, are the mutable collection `state`. The module is in `train()` mode in
    training and `eval()` mode otherwise, and its RNG streams are seeded anew for each microbatch.

    Args:
      make_module: takes `rngs`, an `nnx.Rngs`, and returns the module.
      loss_fn: takes the module and a batch, and `step`, `rngs`, `training` and `example_ids` if it
        has such arguments. It returns the loss, or `(loss, metrics)`.
      forward_fn: with `batch_loss_fn` in place of `loss_fn`, for a loss that joins rows. It takes
        the same, and returns arrays with a row for each example. Microbatches split only this.
      batch_loss_fn: as `loss_fn`, but takes `(module, outputs, batch)`, of the whole batch.
      loss_normalizer: takes a batch, and returns the divisor of a summed loss.
      loss_reduction: "sum" or "mean", how the loss combines over rows. By default that is checked.
      not_losses: a regular expression for values that the module sows and that may go unused.

    >>> def loss_fn(module, batch):
    ...     return ((module(batch["x"]) - batch["y"]) ** 2).mean()
    >>> model = NnxModel(lambda rngs: nnx.Linear(2, 1, rngs=rngs), loss_fn)
    """

    def __init__(
        self,
        make_module: Callable[..., nnx.Module],
        loss_fn: Callable[..., Any] | None = None,
        *,
        forward_fn: Callable[..., Any] | None = None,
        batch_loss_fn: Callable[..., Any] | None = None,
        loss_normalizer: Callable[[Batch], jax.typing.ArrayLike] | None = None,
        loss_reduction: str | None = None,
        not_losses: str | None = None,
    ) -> None:
        if isinstance(make_module, nnx.Module) or not callable(make_module):
            raise TypeError(
                "`make_module` must build the module, as `lambda rngs: Network(rngs)` does. To "
                "start from a module's weights, pass `model.variables(module)` to `train` as "
                "`initial_variables`."
            )
        if not (loss_fn is None) == (forward_fn is not None) == (batch_loss_fn is not None):
            raise TypeError("Give either `loss_fn`, or both `forward_fn` and `batch_loss_fn`.")
        # Only if they are given, since results record a model's attributes.
        if forward_fn is not None:
            self._rows_fn = forward_fn
            self.forward_fn, self.batch_loss_fn = self._forward, self._batch_loss
            vars(self).update(loss_fn=None, eval_fn=None)
        if not_losses is not None:
            self.not_losses = not_losses
        self._make_module, self._loss_fn = make_module, batch_loss_fn or loss_fn
        self.loss_normalizer, self.loss_reduction = loss_normalizer, loss_reduction
        self._graph, self._shapes = jax.eval_shape(lambda: nnx.split(self._new(jax.random.key(0))))

    def module(self, trained: _HasVariables | Mapping[str, PyTree]) -> Any:
        """Returns the module in `eval()` mode, from a train state or from `load_variables`."""
        if not isinstance(trained, Mapping):
            trained = {_PARAMS: trained.params, **trained.flax_mutables}
        # A half-precision parameter is trained and stored in float32.
        arrays = _arrays(self._shapes)
        own = {x.name: x.value.dtype for x in arrays if isinstance(x.owner, nnx.Param)}
        typed = {name: jnp.asarray(x, own.get(name)) for name, x in by_name(dict(trained)).items()}
        module = self._merge(typed, jax.random.key(0))
        module.eval()
        return module

    def variables(self, module: nnx.Module) -> dict[str, PyTree]:
        """Returns a module's parameters and state, for `train`'s `initial_variables`."""
        arrays = _arrays(nnx.state(module))
        return _nest({x.name: x.value for x in arrays if not isinstance(x.owner, nnx.RngState)})

    def get_initial_variables(
        self, rng: jax.Array, input_shapes: PyTree, input_types: PyTree
    ) -> dict[str, PyTree]:
        variables = self.variables(self._new(rng))
        axes = _nest({x.name: names for x in _arrays(self._shapes) if (names := _axes_of(x))})
        return variables | {f"{collection}_axes": tree for collection, tree in axes.items()}

    def loss_fn(
        self,
        params: PyTree,
        batch: Batch,
        dropout_rng: jax.Array | None,
        mutables: Mapping[str, PyTree] | None = None,
        step: jax.typing.ArrayLike = 0,
        example_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, PyTree]:
        if dropout_rng is None:
            return self.eval_fn(params, batch, mutables, step, example_ids=example_ids)
        return self._loss(_Call(params, mutables, step, dropout_rng, True, example_ids), batch)

    def eval_fn(
        self,
        params: PyTree,
        batch: Batch,
        mutables: Mapping[str, PyTree] | None = None,
        step: jax.typing.ArrayLike = 0,
        rng: jax.Array | None = None,
        example_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, PyTree]:
        return self._loss(_Call(params, mutables, step, rng, False, example_ids), batch)

    def _forward(
        self,
        params: PyTree,
        batch: Batch,
        dropout_rng: jax.Array | None,
        mutables: Mapping[str, PyTree] | None = None,
        step: jax.typing.ArrayLike = 0,
        rng: jax.Array | None = None,
        example_ids: jax.Array | None = None,
    ) -> PyTree:
        training = dropout_rng is not None
        call = _Call(
            params, mutables, step, dropout_rng if training else rng, training, example_ids
        )
        outputs, updated = self._run(self._rows_fn, call, batch)
        return (outputs, updated) if mutables else outputs

    def _batch_loss(
        self,
        params: PyTree,
        outputs: PyTree,
        batch: Batch,
        mutables: Mapping[str, PyTree] | None = None,
        step: jax.typing.ArrayLike = 0,
        rng: jax.Array | None = None,
        training: bool = False,
        example_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, PyTree]:
        return self._loss(_Call(params, mutables, step, rng, training, example_ids), outputs, batch)

    def _loss(self, call: _Call, *args: Any) -> tuple[jax.Array, PyTree]:
        result, updated = self._run(self._loss_fn, call, *args)
        if not isinstance(result, tuple):
            result = result, {}
        if len(result) != 2:
            name = "batch_loss_fn" if hasattr(self, "batch_loss_fn") else "loss_fn"
            raise TypeError(
                f"`{name}` returned {len(result)} values. Return the loss, or `(loss, metrics)`."
            )
        loss, metrics = result
        return loss, (metrics, updated) if updated else metrics

    def _run(self, function: Any, call: _Call, *args: Any) -> tuple[Any, dict[str, PyTree]]:
        """Returns what the user's function does, and in training the module's new state."""
        rng = jax.random.key(0) if call.rng is None else _typed(call.rng)
        for_module, for_loss = jax.random.split(rng)
        module = self._merge({_PARAMS: call.params, **(call.mutables or {})}, for_module)
        if call.training:
            module.train()
        else:
            module.eval()
        offered = {
            "step": call.step,
            "rngs": nnx.Rngs(for_loss),
            "training": call.training,
            "example_ids": call.example_ids,
        }
        taken = inspect.signature(function).parameters
        result = function(module, *args, **{k: v for k, v in offered.items() if k in taken})
        return result, self._state_of(module) if call.training else {}

    def _state_of(self, module: nnx.Module) -> dict[str, PyTree]:
        """What a call added, by `sow` or by assignment, is not kept, and so may be a lost loss."""
        own = {x.name for x in _arrays(self._shapes)}
        kept = {}
        for name, value, owner in _arrays(nnx.state(module)):
            kind, is_new = type(owner).__name__, name not in own
            # `sow` makes a tuple, and has marked it already.
            is_assigned = isinstance(owner, nnx.Variable) and owner.get_value() is value
            if (
                is_assigned
                and not isinstance(owner, nnx.Param)
                and (is_new or "loss" in kind.lower())
            ):
                mark_sown(f"{kind}/{name.partition('/')[2]}", value)
            if not isinstance(owner, nnx.Param | nnx.RngState | nnx.Intermediate):
                kept[name] = value
        return _nest(kept) if any(name in own for name in kept) else {}

    def _new(self, rng: jax.Array) -> nnx.Module:
        rngs = nnx.Rngs(_typed(rng))
        with nnx.use_eager_sharding(False):  # Its axes may be logical ones, which the mesh lacks.
            try:
                module = self._make_module(rngs=rngs)
            except TypeError as error:  # A module class has no signature to read.
                if "unexpected keyword argument 'rngs'" not in str(error):
                    raise
                module = self._make_module(rngs)
        if not isinstance(module, nnx.Module):
            raise TypeError(f"`make_module` returned a {type(module).__name__}, no `nnx.Module`.")
        nnx.pop(module, nnx.Intermediate)
        _mark_arrays_as_data(module)
        return module

    def _merge(self, variables: Mapping[str, PyTree], rng: jax.Array) -> Any:
        given = by_name(variables)

        def value_of(index: int, array: _Array) -> Any:
            if isinstance(array.owner, nnx.RngKey):
                return jax.random.split(jax.random.fold_in(rng, index), array.value.shape)
            if isinstance(array.owner, nnx.RngState):  # The stream's count.
                return jnp.zeros(array.value.shape, array.value.dtype)
            if array.name not in given:
                raise ValueError(f"The module has {array.name}, which these variables lack.")
            return given[array.name]

        values = [value_of(index, array) for index, array in enumerate(_arrays(self._shapes))]
        return nnx.merge(self._graph, jax.tree.unflatten(jax.tree.structure(self._shapes), values))


def _mark_arrays_as_data(module: nnx.Module) -> None:
    """NNX takes a bare array that was made under `jit`, such as a table of positions, as static."""
    for _path, member in nnx.iter_modules(module):
        for name, value in list(vars(member).items()):
            if isinstance(value, jax.Array):
                setattr(member, name, nnx.data(value))


def _arrays(state: nnx.State[Any, Any]) -> Iterator[_Array]:
    """In the order of the state's leaves."""
    for path, owner in by_name(state, lambda node: isinstance(node, nnx.Variable)).items():
        name = f"{_PARAMS if isinstance(owner, nnx.Param) else _STATE}/{path}"
        values = jax.tree.leaves(owner)
        for index, value in enumerate(values):
            yield _Array(name if len(values) == 1 else f"{name}/{index}", value, owner)


def _axes_of(array: _Array) -> tuple[Any, ...]:
    """The names that `nnx.with_partitioning` gave to its axes."""
    metadata = array.owner.get_metadata() if isinstance(array.owner, nnx.Variable) else {}
    if not (sharding := metadata.get("out_sharding")):
        return ()
    rules = dict(metadata.get("sharding_rules") or ())
    names = tuple(rules.get(name, name) for name in getattr(sharding, "spec", sharding))
    return names + (None,) * (array.value.ndim - len(names))


def _typed(rng: jax.Array) -> jax.Array:
    return rng if jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(rng)


def _nest(named: Mapping[str, Any]) -> dict[str, PyTree]:
    return flax.traverse_util.unflatten_dict(dict(named), sep="/")
