"""Training batches from a seqio task or mixture, through an iterator that can be saved."""

import atexit
import contextlib
import copy
import functools
import hashlib
import inspect
import logging
import pathlib
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import seqio
import tensorflow as tf

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.data import source
from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.interop.seqio import converters
from t5x_metrics._src.interop.seqio.converters import CHUNK, TASK, DecoderConverter, to_rows
from t5x_metrics._src.interop.seqio.file_tasks import LOOKUP, TokenizedTask
from t5x_metrics._src.interop.seqio.tasks import (
    TaskOrMixture,
    digest_of,
    find,
    subtasks,
    without_eos_after_a_cut,
)
from t5x_metrics._src.models.protocol import abilities_of
from t5x_metrics._src.sharding.partitioner import Partitioner

_logger = logging.getLogger(__name__)
_DEFAULT_SAMPLE_FN = inspect.signature(seqio.Mixture.__init__).parameters["sample_fn"].default
# Operations with state that a saved iterator leaves out.
_HIDDEN_STATE = re.compile(
    r".*PyFunc.*|GeneratorDataset|.*Variable.*|Random(?!Dataset|Index).*|TruncatedNormal|Multinomial"
)
_Stage = Callable[[tf.data.Dataset], tf.data.Dataset]
_open_batches: "weakref.WeakSet[TaskBatches]" = weakref.WeakSet()


def train_batches(
    task: str | TaskOrMixture,
    model: object,
    batch_size: int,
    lengths: Mapping[str, int] | None = None,
    *,
    partitioner: Partitioner | None = None,
    split: str = "train",
    pack: bool = True,
    seed: int = 0,
    use_cached: bool = False,
) -> Iterator[dict[str, Any]]:
    """Returns this process's shard of shuffled batches, as an iterator that a run can resume.

    It is endless, but `train` can take `epochs` of a task whose source knows its size.

    Args:
      task: a seqio task or mixture, or its registered name.
      model: gives `FEATURE_CONVERTER_CLS`, by default seqio's `EncDecFeatureConverter`, or
        its `DecoderFeatureConverter` for a decoder-only model. With
        that default and `task_names`, a mixture's batches also have `decoder_task_ids`.
      batch_size: rows in the global batch.
      lengths: tokens in a row, by task feature. A file task can choose its own.
      partitioner: says which shard this process reads.
      split: of the task.
      pack: put several examples in a row.
      seed: of shuffling, mixing and random preprocessing.
      use_cached: read seqio's offline cache.

    >>> from t5x_metrics.tasks import demo
    >>> batches = train_batches(demo.MIXTURE, None, 4, {"inputs": 32, "targets": 24})
    >>> next(batches)["decoder_target_tokens"].shape
    (4, 24)
    """
    provider, abilities = find(task), abilities_of(model)
    if isinstance(provider, seqio.Task):
        provider = without_eos_after_a_cut(provider)
    tasks = subtasks(provider, split, abilities)
    sources = [t.digest(split) if isinstance(t, TokenizedTask) else t.name for t in tasks]
    if isinstance(provider, seqio.Mixture):
        sources += [provider.get_rate(subtask) for subtask in tasks]
    require_count("batch_size", batch_size)
    index, count = (partitioner or Partitioner()).data_shard
    if batch_size % count:
        raise ValueError(f"A batch of {batch_size} does not split over {count} data shards.")
    if isinstance(provider, TokenizedTask) and lengths is None:
        lengths = source.training_lengths(provider.length_counts(split))
    converters.check_lengths(lengths, provider, abilities, complete=True)
    lengths = dict(lengths or {})
    for subtask in tasks:
        if isinstance(subtask, TokenizedTask):
            subtask.require_room(split, lengths)
    if isinstance(provider, TokenizedTask):
        source.report_truncation(provider.length_counts(split), lengths, split, provider.name)

    names = list(abilities.task_names)
    options = {
        "split": split,
        "use_cached": use_cached,
        "shuffle": True,
        "seed": seed,
        "shard_info": seqio.ShardInfo(index, count),
        "num_epochs": None,
        "try_in_mem_cache": False,  # The cache would repeat the first epoch's order for ever.
    }
    in_order = options | {"shuffle": False, "num_epochs": 1, "shard_info": None}
    if converters.is_plain_encoder_decoder(abilities) and set(lengths) == {"inputs", "targets"}:
        chunks = _padded(provider, lengths, names, options).batch(CHUNK, drop_remainder=True)
        rows = chunks.map(lambda examples: to_rows(examples, pack)).unbatch()
    else:
        converter = converters.converter_for(provider, abilities, pack=pack)
        if isinstance(converter, DecoderConverter) and converter.may_overflow(lengths):
            for subtask in tasks:
                converter.require_context(subtask.name, subtask.get_dataset(lengths, **in_order))
        if isinstance(provider, seqio.Mixture):
            takes_numbers = isinstance(converter, DecoderConverter)
            provider = _numbering_tasks(provider, names if takes_numbers else ())
        rows = converter(provider.get_dataset(lengths, **options), lengths)
    settings = sources, sorted(lengths.items()), names, split, batch_size, pack, seed, use_cached
    size = _size_of(provider, split, use_cached)

    @functools.cache
    def data_digest() -> str | None:
        if isinstance(provider, TokenizedTask):  # Its digest is among the settings.
            return None
        return digest_of(_before_preprocessing(provider, lengths, in_order))

    def for_epochs(epochs: int) -> Iterator[dict[str, Any]]:
        if size is None:
            raise ValueError(_why_no_epochs(provider, split))
        examples = provider.get_dataset(lengths, **(options | {"num_epochs": epochs}))
        finite = converters.converter_for(provider, abilities, pack=pack)(examples, lengths)
        batches = _iterate(finite.batch(batch_size // count), (*settings, epochs))
        batches.fingerprint = _hashed((settings, data_digest()))
        return batches

    batches = _iterate(rows.batch(batch_size // count, drop_remainder=True), settings)
    is_exact = size is not None and _keeps_its_size(provider, lengths, options)
    batches.examples_per_epoch, batches.for_epochs = size if is_exact else None, for_epochs
    named = getattr(provider, "macros", {"MIXTURE_OR_TASK_NAME": provider.name})
    batches.macros = named | {"TASK_FEATURE_LENGTHS": lengths, "PACK": pack}
    targets = provider.output_features.get("targets")
    batches.vocabulary = None if targets is None else targets.vocabulary
    return batches


def _size_of(provider: TaskOrMixture, split: str, use_cached: bool) -> int | None:
    if isinstance(provider, seqio.Mixture):
        return None
    # Training by steps needs no size, however the source says that it has none.
    with contextlib.suppress(KeyError, NotImplementedError, TypeError, ValueError):
        if use_cached:
            return provider.get_cached_stats(split)["examples"]
        return provider.num_input_examples(split)
    return None


def _keeps_its_size(
    task: seqio.Task, lengths: Mapping[str, int], options: Mapping[str, Any]
) -> bool:
    """Whether tf.data can tell, without reading any, that each example is made into just one."""
    if isinstance(task, TokenizedTask):
        return True
    size, sizes = 1009, set()

    def watched(stage: _Stage, examples: tf.data.Dataset) -> tf.data.Dataset:
        made = stage(examples.apply(tf.data.experimental.assert_cardinality(size)))
        sizes.add(int(made.cardinality()))
        return made

    _watch_stages(task, lengths, options, watched)
    return sizes == {size}


def _before_preprocessing(
    task: seqio.Task, lengths: Mapping[str, int], options: Mapping[str, Any]
) -> tf.data.Dataset:
    """What the task reads, from its source or its cache. Preprocessors may be random."""
    given = []

    def watched(stage: _Stage, examples: tf.data.Dataset) -> tf.data.Dataset:
        given.append(examples)
        return stage(examples)

    _watch_stages(task, lengths, options, watched)
    if given[0].cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(f"{task.name!r} never ends, so it has no epochs. Remove its `repeat`.")
    return given[0]


def _watch_stages(
    task: seqio.Task,
    lengths: Mapping[str, int],
    options: Mapping[str, Any],
    watched: Callable[[_Stage, tf.data.Dataset], tf.data.Dataset],
) -> None:
    """Builds the task's dataset, with `watched` around each of its stages of preprocessing."""

    def around(stage: Any, examples: tf.data.Dataset, *args: Any, **kwargs: Any) -> Any:
        return watched(lambda given: stage(given, *args, **kwargs), examples)

    probe = copy.copy(task)
    probe.preprocess_precache = functools.partial(around, task.preprocess_precache)
    probe.preprocess_postcache = functools.partial(around, task.preprocess_postcache)
    probe.get_dataset(lengths, **options)


def _why_no_epochs(provider: TaskOrMixture, split: str) -> str:
    if isinstance(provider, seqio.Mixture):
        reason = f"{provider.name!r} is a mixture, which draws from its tasks without end."
    else:
        reason = (
            f"The size of {provider.name!r} is not known. Give its source "
            f"`num_input_examples={{{split!r}: ...}}`."
        )
    return f"{reason} To train without epochs, set `train_steps` (TRAIN_STEPS)."


def _padded(
    provider: TaskOrMixture,
    lengths: Mapping[str, int],
    names: Sequence[str],
    options: Mapping[str, Any],
) -> tf.data.Dataset:
    """Examples at full length. A mixture's have `task`, an index into `names`, if there are any."""

    def pad(example: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        padded = {name: _pad(name, example[name], size) for name, size in lengths.items()}
        return padded | ({"task": example[TASK]} if TASK in example else {})

    if not isinstance(provider, seqio.Mixture):
        if isinstance(provider, TokenizedTask):
            return provider.padded(
                lengths, options["split"], options["seed"], options["shard_info"]
            )
        return provider.get_dataset(lengths, **options).map(pad)

    mixture = _numbering_tasks(provider, names)
    unpadded = mixture.get_task_dataset

    def in_chunks(task: seqio.Task, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        if not isinstance(task, TokenizedTask):
            return unpadded(task, *args, **kwargs).map(pad)
        examples = _padded(task, lengths, names, options)
        if not names:
            return examples
        number = names.index(task.name)
        chunks = examples.batch(CHUNK, drop_remainder=True)
        return chunks.map(lambda x: {**x, "task": tf.fill([CHUNK], number)}).unbatch()

    if type(provider) is seqio.Mixture and provider._sample_fn is _DEFAULT_SAMPLE_FN:
        mixture.get_task_dataset, mixture._sample_fn = in_chunks, _sample
        return mixture.get_dataset(lengths, **options, log_mixing_proportions=False)
    # The user's code sees examples as under seqio.
    return mixture.get_dataset(lengths, **options, log_mixing_proportions=False).map(pad)


def _numbering_tasks(mixture: seqio.Mixture, names: Sequence[str]) -> seqio.Mixture:
    """A copy whose examples have `TASK`, an index into `names`, if there are any."""
    if names and (unnamed := [task.name for task in mixture.tasks if task.name not in names]):
        raise ValueError(f"The model's `task_names` lack {unnamed}, which {mixture.name!r} has.")

    def numbered(task: seqio.Task, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        task = without_eos_after_a_cut(task)
        examples = mixture.get_task_dataset(task, *args, **kwargs)
        return examples.map(lambda x: {**x, TASK: names.index(task.name)}) if names else examples

    numbering = copy.copy(mixture)
    numbering.get_task_dataset = numbered
    return numbering


def _pad(name: str, tokens: tf.Tensor, size: int) -> tf.Tensor:
    if not tokens.dtype.is_integer:
        raise ValueError(
            f"The feature {name!r} holds {tokens.dtype.name}, not token ids. Tokenise it, or give "
            "the model a FEATURE_CONVERTER_CLS that takes it."
        )
    cut = tf.cast(tokens[:size], tf.int32)
    return tf.ensure_shape(tf.pad(cut, [(0, size - tf.size(cut))]), [size])


def _sample(datasets: list[tf.data.Dataset], rates: Sequence[float], seed: int) -> tf.data.Dataset:
    """Mixes as `sample_from_datasets` does, but draws a chunk of choices at a time."""
    logits = tf.math.log([[float(rate) for rate in rates]])
    keys = tf.data.Dataset.random(seed).batch(2)
    choices = keys.map(lambda key: tf.random.stateless_categorical(logits, CHUNK, key)[0])
    return tf.data.Dataset.choose_from_datasets(datasets, choices.unbatch())


def _iterate(dataset: tf.data.Dataset, settings: Any) -> "TaskBatches":
    """Returns an iterator that has `get_state` and `set_state` if its position can be saved.

    A position restores only under the same `settings`. tf.data itself would accept any.
    """
    options = tf.data.Options()
    # The tokeniser counts as stateful, though it only holds its model.
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    options.deterministic = True
    dataset = dataset.with_options(options)
    if reason := _why_unsaveable(dataset):
        _logger.info(
            "This task's position cannot be saved (%s), so a resumed run will read its data "
            "again from the start.",
            reason,
        )
        return TaskBatches(dataset)
    return ResumableBatches(dataset, _hashed(settings))


def _hashed(settings: Any) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()


class TaskBatches:
    """Training batches also have what the loop's `Endless` describes, and what a run records."""

    examples_per_epoch: int | None
    for_epochs: Callable[[int], Iterator[dict[str, Any]]]
    macros: Mapping[str, object]
    vocabulary: Vocabulary | None
    fingerprint: str  # Of those by epochs: of their data and settings, but not of the epochs.

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._iterator = iter(dataset)
        # Its threads call Python, so they must end before the interpreter does.
        _open_batches.add(self)

    def close(self) -> None:
        self._iterator = iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), next(self._iterator))


class ResumableBatches(TaskBatches):
    def __init__(self, dataset: tf.data.Dataset, settings: str) -> None:
        super().__init__(dataset)
        self._settings = settings

    def get_state(self) -> dict[str, Any] | None:
        with tempfile.TemporaryDirectory() as folder:
            try:
                tf.train.Checkpoint(iterator=self._iterator).write(f"{folder}/data")
            except tf.errors.UnimplementedError:  # Some kind of dataset in it cannot be saved.
                return None
            files = {path.name: path.read_bytes() for path in pathlib.Path(folder).iterdir()}
        return {"fingerprint": self._settings, "files": files}

    def set_state(self, state: Mapping[str, Any] | None) -> None:
        if state is None:
            raise ValueError("tf.data could not save this task's position.")
        if state["fingerprint"] != self._settings:
            raise ValueError("the data, or its batch size, lengths, packing or seed, has changed.")
        with tempfile.TemporaryDirectory() as folder:
            for name, content in state["files"].items():
                pathlib.Path(folder, pathlib.Path(name).name).write_bytes(content)
            tf.train.Checkpoint(iterator=self._iterator).read(f"{folder}/data").assert_consumed()


@atexit.register
def _close_batches() -> None:
    for batches in list(_open_batches):
        batches.close()


def _why_unsaveable(dataset: tf.data.Dataset) -> str | None:
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
        )
    except tf.errors.OpError as error:
        return "it runs Python code" if "Generator" in error.message else "tf.data cannot copy it"
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    others = {node.op for node in nodes if LOOKUP not in node.name}
    hidden = sorted(filter(_HIDDEN_STATE.fullmatch, others))
    return f"it uses {hidden[0]}" if hidden else None
