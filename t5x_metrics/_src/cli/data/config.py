"""The data macros. `DataConfig` is public, so what is derived from it is in functions."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.data.files.pairs import PairReader
from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.scoring.scorer import Scorer

FILE_SETTINGS = """
    columns records encoding input_template target_template labels choices right_choice messages
    extract id_column slice_by cluster_by metrics chat target_separator objective cut_inputs
    num_shots shots_file eval_tasks
""".split()  # noqa: SIM905
_ALLOWED = {"objective": ("language_model", "span_corruption"), "cut_inputs": ("start", "end")}
AS_TRAINED = "as trained"  # How a gin file leaves a text unset.


class Unset(str):
    """A default that gives way to a run's own text format. The same text, if given, does not."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Where a command's data comes from: a registered seqio task, files, or ready batches.

    `data.gin` binds each field to the macro of its name in capitals. In `eval` and `infer`, the
    templates, `labels`, `chat` and `target_separator` are by default those of the run.

    >>> DataConfig(eval_file="dev.tsv", input_template="sst2 sentence: {sentence}").batch_size
    32
    """

    mixture_or_task_name: str | None = None
    mixture_or_task_module: str | Sequence[str] | None = None
    use_cached_tasks: bool = False
    eval_split: str | None = "validation"
    train_file: str | Sequence[str] | None = None
    eval_file: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None
    columns: Sequence[str] | None = None
    records: str | None = None
    encoding: str | None = None
    input_template: str = Unset("{inputs}")
    target_template: str | Sequence[str] | None = Unset("{targets}")
    labels: Mapping[Any, str] | None = None
    choices: str | Sequence[str] | None = None
    right_choice: str | None = None
    messages: str | None = None
    prediction_template: str | None = None
    extract: str | None = None
    id_column: str | None = None
    slice_by: str | Sequence[str] | None = None
    cluster_by: str | None = None
    chat: bool | None = None
    target_separator: str = Unset(" ")
    objective: str | None = None
    cut_inputs: str | None = None
    num_shots: int = 0
    shots_file: str | Sequence[str] | None = None
    shots_target_template: str = Unset("{targets}")
    eval_tasks: Mapping[str, Mapping[str, Any]] | None = None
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
        for field in dataclasses.fields(self):
            if isinstance(field.default, Unset) and getattr(self, field.name) == AS_TRAINED:
                object.__setattr__(self, field.name, field.default)
        require_count("BATCH_SIZE", self.batch_size)
        if self.eval_steps is not None:
            require_count("EVAL_STEPS", self.eval_steps)
        for name, kind in {"pack": bool, "use_cached_tasks": bool, "chat": bool | None}.items():
            if not isinstance(getattr(self, name), kind):  # type: ignore[arg-type]
                raise ValueError(
                    f"{name.upper()} must be True or False, not {getattr(self, name)!r}."
                )
        if self.prediction_template is not None and not (self.eval_file or self.eval_tasks):
            raise ValueError("Set EVAL_FILE to the file that holds the predictions.")
        require_count("NUM_SHOTS", self.num_shots, least=0)
        for name, allowed in _ALLOWED.items():
            if (value := getattr(self, name)) not in (None, *allowed):
                raise ValueError(f"{name.upper()} must be one of {list(allowed)}, not {value!r}.")
        self._check_file_settings()
        sources = {
            "MIXTURE_OR_TASK_NAME": self.mixture_or_task_name,
            "TRAIN_FILE or EVAL_FILE": has_files(self),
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
        for name in ("id_column", "cluster_by", "messages"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ValueError(f"{name.upper()} must be the name of a column, not {value!r}.")
        is_list = isinstance(self.slice_by, str | list | tuple | None)
        if not is_list or not all(isinstance(name, str) for name in slice_columns(self)):
            raise ValueError(f"SLICE_BY must be a list like ['topic'], not {self.slice_by!r}.")
        if not has_files(self) and (names := file_settings(self)):
            raise ValueError(
                f"{names[0].upper()} applies to TRAIN_FILE and EVAL_FILE; neither is set."
            )


def has_files(config: DataConfig) -> bool:
    return bool(config.train_file or config.eval_file or config.eval_tasks)


def file_settings(config: DataConfig) -> list[str]:
    """Of the settings that apply only to files, those that are set."""

    def is_set(name: str) -> bool:
        default = getattr(DataConfig, name)
        as_list = list(default) if isinstance(default, tuple) else []  # As gin spells it.
        return getattr(config, name) not in (None, False, default, as_list)

    return list(filter(is_set, FILE_SETTINGS))


def cuts_start(config: DataConfig) -> bool | None:
    """`None` leaves it to the kind of model."""
    return None if config.cut_inputs is None else config.cut_inputs == "start"


def is_chat(config: DataConfig) -> bool:
    return bool(config.chat or config.messages)


def max_examples(config: DataConfig) -> int | None:
    """Of each task that is evaluated."""
    return None if config.eval_steps is None else config.eval_steps * config.batch_size


def slice_columns(config: DataConfig) -> list[str]:
    """`slice_by`, which may be one name, as a list."""
    return [config.slice_by] if isinstance(config.slice_by, str) else list(config.slice_by or ())


def reader_for(config: DataConfig) -> PairReader:
    """What reads the files as the settings say."""
    named = [config.id_column, *slice_columns(config), config.cluster_by]
    return PairReader(
        config.input_template,
        config.target_template,
        config.labels,
        config.columns,
        records=config.records,
        encoding=config.encoding,
        choices=config.choices,
        right_choice=config.right_choice,
        messages=config.messages,
        prediction_template=config.prediction_template,
        named_columns=[name for name in named if name is not None],
    )


def scorer_for(config: DataConfig, reader: PairReader) -> Scorer:
    return Scorer(
        config.metrics or (),
        reader.label_words,
        slice_by=slice_columns(config),
        cluster_by=config.cluster_by,
        id_column=config.id_column,
    )
