"""Learning rates by name, which may depend on the length of the run."""

import logging
import math

import jax
import jax.numpy as jnp
import optax

from t5x_metrics._src.base.arguments import require_count, require_number

_logger = logging.getLogger(__name__)
_NAMES = ("constant", "linear", "cosine", "rsqrt")


class NamedSchedule:
    """Rises from 0 to `peak` in a straight line, and then stays or falls as its name says.

    Attributes:
      needs_length: whether it can be called only after `fit_to`.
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

    def __call__(self, step: jax.Array) -> jax.typing.ArrayLike:
        if not self._is_ready:
            raise ValueError(
                "This `lr_schedule` or `warmup_steps` depends on the length of the run, which only "
                "`train` knows. In a loop of your own, pass an optax schedule as `learning_rate`."
            )
        warmup = self._warmup_steps
        if not warmup:
            return self._after_warmup(step)
        rise = optax.linear_schedule(0.0, self._peak, warmup)
        return optax.join_schedules([rise, self._after_warmup], [warmup])(step)

    @property
    def _warmup_steps(self) -> int:
        if self._warmup_is_share:  # Rounded first, since 0.07 * 100 is a little over 7.
            return math.ceil(round(self._warmup * self._train_steps, 6))
        return int(self._warmup)

    def _after_warmup(self, step: jax.typing.ArrayLike) -> jax.typing.ArrayLike:
        warmup = self._warmup_steps
        remaining = max(self._train_steps - warmup, 1)
        if self._name == "linear":
            return optax.linear_schedule(self._peak, 0.0, remaining)(step)
        if self._name == "cosine":
            return optax.cosine_decay_schedule(self._peak, remaining)(step)
        if self._name == "rsqrt":
            return self._peak * jnp.sqrt(max(warmup, 1) / jnp.maximum(step + warmup, 1))
        return self._peak
