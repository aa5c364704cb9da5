"""The data macros."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.data.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Where a command's data comes from: a registered seqio task, files, or ready batches.

    `data.gin` binds each field to the macro of its name in capitals.

    >>> DataConfig(eval_file="dev.tsv", input_template="sst2 sentence: {sentence}").batch_size
    32
    """

    mixture_or_task_name: str | None = None
    mixture_or_task_module: str | Sequence[str] | None = None
    use_cached_tasks: bool = False
    eval_split: str | None = "validation"
    train_file: str | Sequence[str] | None = None
    eval_file: str | Sequence[str] | None = None
    columns: Sequence[str] | None = None
    input_template: str = "{inputs}"
    target_template: str | None = "{targets}"
    labels: Mapping[Any, str] | None = None
    metrics: Sequence[str | Callable[..., dict[str, Any]]] | None = ("accuracy",)
    vocabulary: Vocabulary | str | None = None
    train_batches: Iterable[Any] | None = None
    eval_batches: Mapping[str, Any] | None = None
    batch_size: int = 32
    task_feature_lengths: Mapping[str, int] | None = None
    pack: bool = True
    eval_steps: int | None = None
    max_decode_length: int | None = None
    random_seed: int = 0

    def __post_init__(self) -> None:
        require_count("BATCH_SIZE", self.batch_size)
        if self.eval_steps is not None:
            require_count("EVAL_STEPS", self.eval_steps)
        for name in ("pack", "use_cached_tasks"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(
                    f"{name.upper()} must be True or False, not {getattr(self, name)!r}."
                )
        self._check_file_settings()
        sources = {
            "MIXTURE_OR_TASK_NAME": self.mixture_or_task_name,
            "TRAIN_FILE or EVAL_FILE": self.train_file or self.eval_file,
            "TRAIN_BATCHES or EVAL_BATCHES": self.train_batches is not None or self.eval_batches,
        }
        given = [name for name, value in sources.items() if value]
        if len(given) != 1:
            problem = f"{' and '.join(given)} are both set" if given else "No data is set"
            choices = "; ".join(sources)
            if self.target_template is None:
                choices = "INFER_FILE; MIXTURE_OR_TASK_NAME"
            raise ValueError(f"{problem}. Set one of: {choices}.")

    def _check_file_settings(self) -> None:
        if self.train_file or self.eval_file:
            return
        for name in ("columns", "input_template", "target_template", "labels", "metrics"):
            default = getattr(DataConfig, name)
            as_list = list(default or ())  # As a gin file spells it.
            if getattr(self, name) not in (None, default, as_list):
                raise ValueError(
                    f"{name.upper()} applies to TRAIN_FILE and EVAL_FILE; neither is set."
                )
