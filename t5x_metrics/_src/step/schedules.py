"""Learning rates by step, in a form that lets their numbers change without compiling."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from t5x_metrics._src.base.arguments import require_count, require_number
from t5x_metrics._src.base.trees import as_float

_logger = logging.getLogger(__name__)
_NAMES = ("constant", "linear", "cosine", "rsqrt")
LearningRate = float | Callable[[jax.Array], jax.typing.ArrayLike]  # Or a schedule, by step.


class NamedSchedule:
    """Rises from 0 to `peak` in a straight line, and then stays or falls as its name says.

    Attributes:
      needs_length: whether it can be used only after `fit_to`.
    """

    def __init__(self, peak: object, name: str | None, warmup_steps: float | None) -> None:
        if peak is None or callable(peak):
            raise ValueError(
                "`lr_schedule` and `warmup_steps` (LR_SCHEDULE, WARMUP_STEPS) need a number as "
                "`learning_rate`, which is their peak. With a schedule of your own, unset them."
            )
        require_number("learning_rate", peak)
        if name not in (None, *_NAMES):
            raise ValueError(f"`lr_schedule` (LR_SCHEDULE) must be one of {_NAMES}, not {name!r}.")
        self._peak = float(peak)  # type: ignore[arg-type]
        self._name = name or "constant"
        self._warmup = 0 if warmup_steps in (None, 0) else warmup_steps  # A share of 0.0 too.
        self._warmup_is_share = isinstance(self._warmup, float) and 0 < self._warmup < 1
        if not self._warmup_is_share:
            require_count("warmup_steps", self._warmup, least=0)
        if self._name == "rsqrt" and not self._warmup:
            _logger.warning(
                "Without a warm-up, 'rsqrt' is at a tenth of its peak after 100 steps. "
                "Set `warmup_steps` (WARMUP_STEPS), which also slows the fall."
            )
        self.needs_length = self._warmup_is_share or self._name in ("linear", "cosine")
        self._train_steps = 0
        self._is_ready = not self.needs_length

    def fit_to(self, train_steps: int) -> None:
        """Call before the step is traced."""
        self._train_steps, self._is_ready = train_steps, True
        if self._warmup_steps >= train_steps > 0:
            _logger.warning(
                "The run's %d steps end inside its warm-up of %d, before the learning rate peaks.",
                train_steps,
                self._warmup_steps,
            )

    def as_pytree(self) -> Partial:
        if not self._is_ready:
            raise ValueError(
                "This `lr_schedule` or `warmup_steps` depends on the length of the run, which only "
                "`train` knows. In a loop of your own, pass an optax schedule as `learning_rate`."
            )
        decay_steps = max(self._train_steps - self._warmup_steps, 1)
        named = functools.partial(_named_rate, self._name)
        return Partial(named, self._peak, self._warmup_steps, decay_steps)

    @property
    def _warmup_steps(self) -> int:
        if self._warmup_is_share:  # Rounded first, since 0.07 * 100 is a little over 7.
            return math.ceil(round(self._warmup * self._train_steps, 6))
        return int(self._warmup)


def schedule_of(learning_rate: LearningRate | NamedSchedule | None) -> Partial:
    """Returns a function from the step to its rate, or to `None` if there is no rate.

    It is a pytree of its numbers, so a program that takes it as an argument serves any rate.
    Only a user's own function hides its numbers, which are then compiled in.
    """
    if isinstance(learning_rate, NamedSchedule):
        return learning_rate.as_pytree()
    if learning_rate is None:
        return Partial(lambda step: None)
    if callable(learning_rate):
        return Partial(functools.partial(_users_rate, learning_rate))
    return Partial(lambda rate, step: as_float(rate), float(learning_rate))


def _users_rate(
    schedule: Callable[[jax.Array], jax.typing.ArrayLike], step: jax.Array
) -> jax.Array:
    rate = schedule(step)
    if callable(rate):
        raise TypeError("`learning_rate` must be a schedule, not its maker. Add `()` in gin.")
    return as_float(rate)


def _named_rate(
    name: str, peak: Any, warmup_steps: Any, decay_steps: Any, step: jax.Array
) -> jax.Array:
    # optax needs a schedule's length to be a constant, so these take shares of a length of 1.
    ramp_steps = jnp.maximum(warmup_steps, 1)
    rising = optax.linear_schedule(0.0, peak, 1)(step / ramp_steps)
    decayed_share = (step - warmup_steps) / decay_steps
    if name == "linear":
        later = optax.linear_schedule(peak, 0.0, 1)(decayed_share)
    elif name == "cosine":
        later = optax.cosine_decay_schedule(peak, 1)(decayed_share)
    elif name == "rsqrt":
        later = peak * jnp.sqrt(ramp_steps / jnp.maximum(step, 1))
    else:
        later = peak
    return as_float(jnp.where(step < warmup_steps, rising, later))
