"""The data macros."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.data.files.pairs import PairReader
from t5x_metrics._src.data.files.splits import task_name
from t5x_metrics._src.data.files.tables import File, Table
from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.scoring.scorer import Scorer

_FILE_SETTINGS = """
    columns records encoding input_template target_template labels choices right_choice messages
    extract id_column slice_by cluster_by metrics chat target_separator objective cut_inputs
    num_shots shots_file eval_tasks
""".split()  # noqa: SIM905
_ALLOWED = {"objective": ("language_model", "span_corruption"), "cut_inputs": ("start", "end")}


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
    eval_file: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None
    columns: Sequence[str] | None = None
    records: str | None = None
    encoding: str | None = None
    input_template: str = "{inputs}"
    target_template: str | Sequence[str] | None = "{targets}"
    labels: Mapping[Any, str] | None = None
    choices: str | Sequence[str] | None = None
    right_choice: str | None = None
    messages: str | None = None
    prediction_template: str | None = None
    extract: str | None = None
    id_column: str | None = None
    slice_by: str | Sequence[str] | None = None
    cluster_by: str | None = None
    chat: bool = False
    target_separator: str = " "
    objective: str | None = None
    cut_inputs: str | None = None
    num_shots: int = 0
    shots_file: str | Sequence[str] | None = None
    shots_target_template: str = "{targets}"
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
        require_count("BATCH_SIZE", self.batch_size)
        if self.eval_steps is not None:
            require_count("EVAL_STEPS", self.eval_steps)
        for name in ("pack", "use_cached_tasks", "chat"):
            if not isinstance(getattr(self, name), bool):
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
            "TRAIN_FILE or EVAL_FILE": self.has_files,
            "TRAIN_BATCHES or EVAL_BATCHES": self.train_batches is not None or self.eval_batches,
        }
        given = [name for name, value in sources.items() if value]
        if len(given) != 1:
            problem = f"{' and '.join(given)} are both set" if given else "No data is set"
            choices = "; ".join(sources)
            if self.target_template is None:
                choices = "INFER_FILE; MIXTURE_OR_TASK_NAME"
            raise ValueError(f"{problem}. Set one of: {choices}.")

    @property
    def has_files(self) -> bool:
        return bool(self.train_file or self.eval_file or self.eval_tasks)

    @property
    def cut_start(self) -> bool | None:
        return None if self.cut_inputs is None else self.cut_inputs == "start"

    def by_task(self) -> dict[str, Self]:
        """The settings of each task that is evaluated, with its own `eval_file`."""
        changes: list[tuple[str, dict[str, Any]]]
        changes = [(name, {"eval_file": file}) for name, file in self.eval_files.items()]
        changes += _task_changes(self.eval_tasks or {}, self.prediction_template is not None)
        tasks = {name: dataclasses.replace(self, eval_tasks=None, **own) for name, own in changes}
        if len(tasks) < len(changes):
            names = [name for name, _ in changes]
            raise ValueError(f"The tasks would be logged as {names}. Give them distinct names.")
        return tasks

    @property
    def eval_files(self) -> dict[str, File]:
        """The files to evaluate, by the names of their tasks."""
        if not isinstance(self.eval_file, Mapping):
            file = self.eval_file
            return {task_name(Table(file).stem): file} if file else {}
        files = {task_name(str(name)): file for name, file in self.eval_file.items()}
        if len(files) < len(self.eval_file):
            raise ValueError(
                f"The tasks in EVAL_FILE, {list(self.eval_file)}, would be logged as "
                f"{list(files)}. Give them names that differ in a letter or digit."
            )
        return dict(files)

    @property
    def slice_columns(self) -> list[str]:
        """`slice_by`, which may be one name, as a list."""
        return [self.slice_by] if isinstance(self.slice_by, str) else list(self.slice_by or ())

    def pair_reader(self) -> PairReader:
        """What reads the files as these settings say."""
        named = [self.id_column, *self.slice_columns, self.cluster_by]
        return PairReader(
            self.input_template,
            self.target_template,
            self.labels,
            self.columns,
            records=self.records,
            encoding=self.encoding,
            choices=self.choices,
            right_choice=self.right_choice,
            messages=self.messages,
            prediction_template=self.prediction_template,
            named_columns=[name for name in named if name is not None],
        )

    def _check_file_settings(self) -> None:
        for name in ("id_column", "cluster_by", "messages"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ValueError(f"{name.upper()} must be the name of a column, not {value!r}.")
        is_list = isinstance(self.slice_by, str | list | tuple | None)
        if not is_list or not all(isinstance(name, str) for name in self.slice_columns):
            raise ValueError(f"SLICE_BY must be a list like ['topic'], not {self.slice_by!r}.")
        if not self.has_files and (names := self.file_settings()):
            raise ValueError(
                f"{names[0].upper()} applies to TRAIN_FILE and EVAL_FILE; neither is set."
            )

    def file_settings(self) -> list[str]:
        """Of the settings that apply only to files, those that are set."""

        def is_set(name: str) -> bool:
            default = getattr(DataConfig, name)
            as_list = list(default) if isinstance(default, tuple) else []  # As gin spells it.
            return getattr(self, name) not in (None, default, as_list)

        return list(filter(is_set, _FILE_SETTINGS))


def scorer_for(config: DataConfig, reader: PairReader) -> Scorer:
    return Scorer(
        config.metrics or (),
        reader.label_words,
        slice_by=config.slice_columns,
        cluster_by=config.cluster_by,
        id_column=config.id_column,
    )


def _task_changes(tasks: Any, has_predictions: bool) -> list[tuple[str, dict[str, Any]]]:
    example = {"dev": {"EVAL_FILE": "dev.csv", "METRICS": ["f1"]}}
    if not isinstance(tasks, Mapping) or not all(isinstance(t, Mapping) for t in tasks.values()):
        raise ValueError(f"EVAL_TASKS must be like {example}, not {tasks!r}.")
    known = {
        *_FILE_SETTINGS,
        "eval_file",
        "task_feature_lengths",
        "eval_steps",
        "max_decode_length",
    }
    known.remove("eval_tasks")
    if has_predictions:
        known.add("prediction_template")
    changes = []
    for name, macros in tasks.items():
        own = {str(macro).lower(): value for macro, value in macros.items()}
        if own.keys() - known or "eval_file" not in own:
            raise ValueError(
                f"The task {name!r} of EVAL_TASKS has {list(macros)}. It needs EVAL_FILE, and may "
                f"have {', '.join(sorted(known)).upper()}."
            )
        changes.append((task_name(str(name)), own))
    return changes
