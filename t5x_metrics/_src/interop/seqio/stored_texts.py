"""Keeps examples on disk, where tf.data can read them in order or shuffled, a block at a time.

A position in the dataset is a block's number, a seed and an offset. So it is small, and it holds
in any process that has stored the same examples.
"""

import collections
import functools
import hashlib
import itertools
import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

_BLOCK_BYTES = 2**23
_END = b"\xff"  # Follows each text. UTF-8 never has this byte.


class StoredTexts:
    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._ordered = _Blocks()
        self.size, digest, block = 0, hashlib.sha256(), bytearray()
        for inputs, targets in pairs:
            if len(block) >= _BLOCK_BYTES:
                self._ordered.append(block)
                block.clear()
            record = inputs.encode() + _END + targets.encode() + _END
            digest.update(record)
            block += record
            self.size += 1
        self._ordered.append(block)
        self.digest = digest.hexdigest()

    def texts(self) -> Iterator[tuple[list[bytes], list[bytes]]]:
        """Yields the inputs and the targets of each block."""
        for block in self._ordered:
            texts = block.split(_END)[:-1]
            yield texts[0::2], texts[1::2]

    def in_order(self) -> tf.data.Dataset:
        blocks = self._ordered
        numbers = tf.data.Dataset.range(len(blocks.sizes))
        return numbers.flat_map(lambda number: _dataset(blocks.pairs(number)))

    def shuffled(self, seed: int | None) -> tf.data.Dataset:
        """Each pass takes the blocks, and the rows within each, in a new order."""
        blocks, shuffle = self._mixed, tf.random.experimental.stateless_shuffle

        def read(number: tf.Tensor, key: tf.Tensor) -> tf.data.Dataset:
            pairs = blocks.pairs(number)
            return _dataset(tf.gather(pairs, shuffle(tf.range(tf.shape(pairs)[0]), key + number)))

        def epoch(key: tf.Tensor) -> tf.data.Dataset:
            order = shuffle(tf.range(len(blocks.sizes), dtype=tf.int64), key - 1)
            return tf.data.Dataset.from_tensor_slices(order).flat_map(lambda n: read(n, key))

        keys = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).batch(2).take(1)
        return keys.flat_map(epoch)

    @functools.cached_property
    def _mixed(self) -> "_Blocks":
        """A copy in which each block is a random sample of the whole, however that was sorted."""
        count = len(self._ordered.sizes)
        if count == 1:
            return self._ordered
        sizes = [0] * count
        for number, part in self._deal():  # A dry run, to learn where each block starts.
            sizes[number] += len(part)
        mixed, offsets = _Blocks(), [0, *itertools.accumulate(sizes)]
        mixed.sizes = [size for size in sizes if size]
        for number, part in self._deal():
            mixed.write(offsets[number], part)
            offsets[number] += len(part)
        return mixed

    def _deal(self) -> Iterator[tuple[int, bytes]]:
        random = np.random.RandomState(0)  # Its stream is the same in every NumPy.
        for inputs, targets in self.texts():
            numbers = random.randint(len(self._ordered.sizes), size=len(inputs)).tolist()
            parts: dict[int, list[bytes]] = collections.defaultdict(list)
            for number, *pair in zip(numbers, inputs, targets, strict=True):
                parts[number] += pair
            yield from ((number, _END.join(texts) + _END) for number, texts in parts.items())


class _Blocks:
    """Blocks of bytes in a temporary file. It has no name, so even a killed run leaves nothing."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def __iter__(self) -> Iterator[bytes]:
        for size, end in zip(self.sizes, itertools.accumulate(self.sizes), strict=True):
            self._file.seek(end - size)
            yield self._file.read(size)

    def append(self, block: bytearray) -> None:
        if block:
            self.write(sum(self.sizes), block)
            self.sizes.append(len(block))

    def write(self, offset: int, content: bytes | bytearray) -> None:
        try:
            self._file.seek(offset)
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"Cannot keep the examples in {tempfile.gettempdir()} ({error.strerror}). Set "
                "TMPDIR to a folder with room for twice their uncompressed text."
            ) from error

    def pairs(self, number: tf.Tensor) -> tf.Tensor:
        """Reads a block as strings of shape [rows, 2], without running Python."""
        ends = tf.constant([0, *itertools.accumulate(self.sizes)], tf.int64)
        start, end = ends[number], ends[number + 1]
        # A dataset holds its function, and through that `self`, which keeps the file open.
        block = tf.data.FixedLengthRecordDataset(
            f"/dev/fd/{self._file.fileno()}", end - start, start, ends[-1] - end
        ).get_single_element()
        return tf.reshape(tf.strings.split([block], _END).values[:-1], [-1, 2])


def _dataset(pairs: tf.Tensor) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices({"inputs": pairs[:, 0], "targets": pairs[:, 1]})
