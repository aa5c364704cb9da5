"""From the data macros to batches and evaluators. seqio is imported only if they need it."""

import dataclasses
import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.models.pretrained import vocabulary_file
from t5x_metrics._src.sharding.partitioner import Partitioner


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
    metrics: Sequence[Any] | None = ("accuracy",)
    vocabulary: Any = None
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
        for name in ("columns", "input_template", "target_template", "labels", "metrics"):
            value, default = getattr(self, name), getattr(DataConfig, name)
            is_set = value not in (None, default, list(default or ()))
            if is_set and not (self.train_file or self.eval_file):
                raise ValueError(
                    f"{name.upper()} applies to TRAIN_FILE and EVAL_FILE; neither is set."
                )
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

    @property
    def _uses_seqio(self) -> bool:
        return bool(self.mixture_or_task_name or self.train_file or self.eval_file)


class Data:
    """A `DataConfig` opened for one model. It fills in the model's vocabulary and task names."""

    def __init__(
        self, config: DataConfig, model: Any, partitioner: Partitioner, checkpoint: str | None
    ) -> None:
        self._config, self._model, self._partitioner = config, model, partitioner
        self.task: Any = self._open_task(checkpoint) if config._uses_seqio else None

    @property
    def eval_split(self) -> str | None:
        """The split of `task` that evaluation reads, if there is one."""
        config = self._config
        file_split = "validation" if config.eval_file and config.eval_split else None
        split = config.eval_split if config.mixture_or_task_name else file_split
        if split and split not in self.task.splits:
            raise ValueError(
                f"{self.task.name!r} has no split {split!r}, only {sorted(self.task.splits)}. "
                "Set EVAL_SPLIT to one of them, or to None to train without evaluating."
            )
        return split or None

    def train_batches(self) -> Iterable[Any]:
        config = self._config
        if config.train_batches is not None:
            return config.train_batches
        if not (config.mixture_or_task_name or config.train_file):
            raise ValueError("No training data is set. Set TRAIN_FILE or TRAIN_BATCHES.")
        from t5x_metrics import tasks

        return tasks.train_batches(
            self.task,
            self._model,
            config.batch_size,
            config.task_feature_lengths,
            partitioner=self._partitioner,
            pack=config.pack,
            seed=config.random_seed,
            use_cached=config.use_cached_tasks,
        )

    def evaluation(self, output_dir: str, batch_size: int) -> tuple[Mapping[str, Any], Any]:
        """Returns the batches for loss evaluation, and the inference evaluator if there is one."""
        config = self._config
        if self.task is None:
            if config.eval_steps is not None:
                raise ValueError("EVAL_STEPS caps seqio tasks and files. Shorten EVAL_BATCHES.")
            return config.eval_batches or {}, None
        if self.eval_split is None:
            return {}, None
        from t5x_metrics import tasks

        options = self._options(batch_size)
        evaluator = tasks.TaskEvaluator(self.task, self._model, output_dir, **options)
        return evaluator.loss_batches, evaluator

    def predictors(self) -> list[Any]:
        if self.task is None or not self.eval_split:
            raise ValueError("There are no inputs. Set INFER_FILE, or a seqio task's EVAL_SPLIT.")
        from t5x_metrics._src.interop.seqio import predictions, registry

        found = registry.subtasks(self.task, self.eval_split, self._model)
        options = self._options(self._config.batch_size)
        return [predictions.Predictor(task, self._model, **options) for task in found]

    def _options(self, batch_size: int) -> dict[str, Any]:
        config = self._config
        return {
            "batch_size": batch_size,
            "partitioner": self._partitioner,
            "split": self.eval_split,
            "lengths": config.task_feature_lengths,
            "max_examples": config.eval_steps and config.eval_steps * config.batch_size,
            "max_decode_length": config.max_decode_length,
            "use_cached": config.use_cached_tasks,
        }

    def _open_task(self, checkpoint: str | None) -> Any:
        from t5x_metrics import tasks
        from t5x_metrics._src.interop.seqio import registry

        config, model = self._config, self._model
        modules = config.mixture_or_task_module or []
        for module in [modules] if isinstance(modules, str) else modules:
            importlib.import_module(module)

        vocabulary = config.vocabulary or getattr(model, "output_vocabulary", None)
        if vocabulary is None and checkpoint and vocabulary_file(checkpoint):
            vocabulary = checkpoint
        if isinstance(vocabulary, str):
            vocabulary = tasks.load_vocabulary(vocabulary)
        if config.mixture_or_task_name:
            task = registry.find(config.mixture_or_task_name)
        elif vocabulary is None:
            raise ValueError(
                "Files need a vocabulary, and the model has none. Set VOCABULARY to a "
                "SentencePiece `.model` file, or to a checkpoint such as google-t5/t5-small."
            )
        else:
            task = tasks.file_task(
                vocabulary,
                train_file=config.train_file,
                eval_file=config.eval_file,
                input_template=config.input_template,
                target_template=config.target_template,
                labels=config.labels,
                metrics=config.metrics or (),
                columns=config.columns,
            )

        # A model asks for these by having the attribute and leaving it empty.
        for feature, name in {"inputs": "input_vocabulary", "targets": "output_vocabulary"}.items():
            if getattr(model, name, False) is None and feature in task.output_features:
                setattr(model, name, vocabulary or task.output_features[feature].vocabulary)
        if hasattr(task, "tasks") and getattr(model, "task_names", None) == ():
            model.task_names = tuple(subtask.name for subtask in task.tasks)
        return task
