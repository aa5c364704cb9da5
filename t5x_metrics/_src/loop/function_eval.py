"""A plain function as a run's `inference_eval`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from t5x_metrics._src.metrics.trees import Summary, flatten_values, is_metric_obj
from t5x_metrics._src.step.state import TrainState

_ONLY_TASK = "eval"


class FunctionEval:
    """Calls `function(train_state)`, with `step` and `on_batch` if it names or requires them.

    It returns values by name, or such dicts by task. So its tasks are known only once it has run.
    """

    task_names = ()

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        signature = inspect.signature(function)
        for count in (1, 2, 3):
            further = list(signature.parameters)[count:]
            keywords = [name for name in ("step", "on_batch") if name in further]
            try:
                signature.bind(*range(count), **dict.fromkeys(keywords))
            except TypeError:
                continue
            self._num_arguments, self._keywords = count, keywords
            return
        raise TypeError(
            "`inference_eval` must take `(train_state)`, `(train_state, step)` or "
            f"`(train_state, step, on_batch)`, but takes `{signature}`."
        )

    def __call__(
        self, train_state: TrainState, step: int, on_batch: Callable[[], None]
    ) -> dict[str, Summary]:
        arguments = train_state, step, on_batch
        offered = {"step": step, "on_batch": on_batch}
        keywords = {name: offered[name] for name in self._keywords}
        results = self._function(*arguments[: self._num_arguments], **keywords)
        if jax.process_index() != 0:
            return {}
        if not isinstance(results, Mapping):
            raise TypeError(
                f"`inference_eval` returned a {type(results).__name__}. Return a dict, such as "
                "{'accuracy': 0.9}, or by task {'dev': {'accuracy': 0.9}}."
            )
        if not all(isinstance(values, Mapping) for values in results.values()):
            results = {_ONLY_TASK: results}
        return {task: _summary_of(values) for task, values in results.items()}


def _summary_of(values: Mapping[str, Any]) -> Summary:
    return flatten_values(
        {tag: x.compute_value() if is_metric_obj(x) else x for tag, x in values.items()}
    )
