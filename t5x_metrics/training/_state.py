"""The train state, and its creation directly on the devices that will hold it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.core
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax

from t5x_metrics.metrics._inputs import as_float, widen_half
from t5x_metrics.metrics._trees import key_name
from t5x_metrics.training._arguments import require_number
from t5x_metrics.training._model import Batch, PyTree
from t5x_metrics.training._partitioner import Partitioner, put


class TrainState(flax.struct.PyTreeNode):
    """What a training step reads and writes. `step` counts the steps taken.

    >>> TrainState(step=jnp.int32(0), params={"w": jnp.ones(2)}).params["w"].shape
    (2,)
    """

    step: jax.Array
    params: PyTree
    opt_state: PyTree = None
    flax_mutables: Mapping[str, PyTree] = flax.struct.field(default_factory=dict)
    skipped_in_a_row: jax.Array | int = 0  # By `NonFiniteGuard`.


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optax optimiser that is given each step's learning rate, so the logged one is its own."""

    make: Any
    learning_rate: Any
    max_grad_norm: float | None

    def __post_init__(self) -> None:
        if isinstance(self.make, optax.GradientTransformation):
            if self.learning_rate is not None:
                raise ValueError(
                    "The optimiser is already built, so `learning_rate` would have no effect. "
                    "Pass its function, `optax.adamw` or in gin `@optax.adamw`, without brackets."
                )
        elif not callable(self.make):
            raise TypeError(f"`optimizer` must be like `@optax.adamw`, not {self.make!r}.")
        elif not callable(self.learning_rate):
            require_number("learning_rate", self.learning_rate)
        if self.max_grad_norm is not None:
            require_number("max_grad_norm", self.max_grad_norm)
        if self.max_grad_norm == 0:
            raise ValueError("`max_grad_norm=0` would zero every gradient. `None` clips nothing.")

    def rate(self, step: jax.Array) -> jax.Array | None:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        if callable(rate):
            raise TypeError("`learning_rate` must be a schedule, not its maker. Add `()` in gin.")
        return None if rate is None else as_float(rate)

    def init(self, params: PyTree) -> PyTree:
        return self._at(jnp.int32(0)).init(widen_half(params))

    def apply(self, state: TrainState, gradients: PyTree) -> TrainState:
        if self.max_grad_norm is not None:
            clip = optax.clip_by_global_norm(self.max_grad_norm)
            gradients, _ = clip.update(gradients, optax.EmptyState())
        wide = widen_half(state.params)
        updates, opt_state = self._at(state.step).update(gradients, state.opt_state, wide)
        params = jax.tree.map(lambda p, w, u: (w + u).astype(p.dtype), state.params, wide, updates)
        return state.replace(step=state.step + 1, params=params, opt_state=opt_state)

    def _at(self, step: jax.Array) -> optax.GradientTransformation:
        rate = self.rate(step)
        return self.make if rate is None else self.make(learning_rate=rate)


class StateFactory:
    """Knows the shapes and shardings of a model's state, and creates it.

    Attributes:
      abstract: the state as `jax.ShapeDtypeStruct`s with shardings.
    """

    def __init__(
        self,
        model: Any,
        batch: Batch,
        partitioner: Partitioner,
        optimizer: Optimizer | None = None,
    ) -> None:
        self._partitioner = partitioner
        self._optimizer = optimizer
        shapes = jax.tree.map(lambda x: x.shape, batch)
        dtypes = jax.tree.map(lambda x: x.dtype, batch)
        axes: dict[str, Any] = {}

        @jax.jit  # Traced once, for the shapes and for the values.
        def random_variables(rng: jax.Array) -> dict[str, PyTree]:
            variables, found = _split_off_axes(model.get_initial_variables(rng, shapes, dtypes))
            axes.update(found)
            return variables

        self._random_variables = random_variables
        with partitioner._tracing():
            state = jax.eval_shape(self._create, 0, {})
        variables = partitioner._shardings(_variables_of(state), axes)
        self.shardings = TrainState(
            step=partitioner.replicated,  # type: ignore[arg-type]
            opt_state=self._follow_params(state, variables["params"]),
            params=variables.pop("params"),
            flax_mutables=variables,
            skipped_in_a_row=partitioner.replicated,  # type: ignore[arg-type]
        )
        self.abstract = jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), state, self.shardings
        )

    def create(self, seed: int, variables: Mapping[str, PyTree] | None = None) -> TrainState:
        """Returns the state at step 0: `variables`, and random values for other collections."""
        abstract = _variables_of(self.abstract)
        if variables is not None and "params" not in variables:
            raise ValueError("Initial variables must be a dict like `{'params': ...}`.")
        given = {
            name: _place(name, flax.core.meta.unbox(tree), abstract[name])
            for name, tree in (variables or {}).items()
            if name in abstract
        }
        with self._partitioner._tracing():
            create = jax.jit(
                self._create, static_argnums=0, donate_argnums=1, out_shardings=self.shardings
            )
            return create(seed, given)

    def _create(self, seed: Any, given: dict[str, PyTree]) -> TrainState:
        variables = {**self._random_variables(jax.random.PRNGKey(seed)), **given}
        params = variables.pop("params")
        opt_state = self._optimizer.init(params) if self._optimizer else None
        return TrainState(jnp.int32(0), params, opt_state, variables, jnp.int32(0))

    def _follow_params(self, state: TrainState, shardings: PyTree) -> PyTree:
        """Shards each optimiser array like the parameter whose path and shape it has."""
        params = jax.tree.leaves_with_path(state.params)
        of_param = {
            (path, param.shape): sharding
            for (path, param), sharding in zip(params, jax.tree.leaves(shardings), strict=True)
        }

        def sharding(path: tuple[Any, ...], array: Any) -> Any:
            suffixes = ((path[start:], array.shape) for start in range(len(path) + 1))
            found = (of_param[key] for key in suffixes if key in of_param)
            return next(found, self._partitioner.replicated)

        return jax.tree.map_with_path(sharding, state.opt_state)


def by_name(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    return {key_name(path): x for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)}


def check_same_arrays(found: Mapping[str, Any], needed: Mapping[str, Any], where: str) -> None:
    """Raises, with the first few differences, unless two descriptions by name agree."""
    differences = [
        f"  {name}: {found.get(name, 'absent')} there, {needed.get(name, 'absent')} here"
        for name in sorted({*found, *needed}, key=lambda name: (name[:6] != "params", name))
        if found.get(name) != needed.get(name)
    ]
    if differences:
        more = [f"  and {len(differences) - 3} more"] if len(differences) > 3 else []
        raise ValueError("\n".join([where, *differences[:3], *more]))


def _variables_of(state: TrainState) -> dict[str, PyTree]:
    return {"params": state.params, **state.flax_mutables}


def _place(collection: str, given: PyTree, abstract: PyTree) -> PyTree:
    found, needed = by_name({collection: given}), by_name({collection: abstract})
    keys = {k for k, x in needed.items() if jnp.issubdtype(x.dtype, jax.dtypes.prng_key)}
    for name in keys & {k for k, x in found.items() if isinstance(x, np.ndarray)}:
        found[name] = jax.random.wrap_key_data(found[name])  # As a checkpoint stores a key.
    check_same_arrays(
        {name: np.shape(x) for name, x in found.items()},
        {name: x.shape for name, x in needed.items()},
        "The initial checkpoint does not fit the model. Use the model that it was saved from.",
    )
    placed = [
        jax.device_put(found[name], x.sharding, may_alias=False)
        if name in keys
        else put(np.asarray(found[name], x.dtype), x.sharding)
        for name, x in needed.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(abstract), placed)


def _split_off_axes(variables: Any) -> tuple[dict[str, PyTree], dict[str, Any]]:
    """Separates arrays from logical axes, given as Flax boxes or as `<collection>_axes`."""
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("`get_initial_variables` must return a dict like `{'params': ...}`.")

    def is_box(node: Any) -> bool:
        return isinstance(node, flax.core.meta.Partitioned)

    def is_names(node: Any) -> bool:
        return hasattr(node, "names") or isinstance(node, tuple | jax.sharding.PartitionSpec)

    arrays = {name: tree for name, tree in variables.items() if not name.endswith("_axes")}
    axes = {name: box.names for name, box in by_name(arrays, is_box).items() if is_box(box)}
    for collection in arrays:
        listed = by_name({collection: variables.get(f"{collection}_axes")}, is_names)
        axes |= {k.removesuffix("_axes"): getattr(v, "names", v) for k, v in listed.items()}
    return jax.tree.map(lambda x: x.value if is_box(x) else x, arrays, is_leaf=is_box), axes
