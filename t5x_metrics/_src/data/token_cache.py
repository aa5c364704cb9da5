"""Tokenises a file once. The result is found again by the file's content."""

import contextlib
import hashlib
import logging
import pathlib
import re
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import filelock
import pyarrow as pa
import sentencepiece
import tokenizers

from t5x_metrics._src.base.cache import cache_folder
from t5x_metrics._src.data import files
from t5x_metrics._src.data.files.tables import Table
from t5x_metrics._src.data.tokenized import Reading, Tokenized, write_tokenized
from t5x_metrics._src.data.vocabulary import StoredVocabulary
from t5x_metrics._src.scoring import spelling

_logger = logging.getLogger(__name__)
_KEPT_SECONDS = 30 * 24 * 3600  # Since an entry's last use.


def tokenize(reading: Reading) -> Tokenized:
    """Says what reading the file says, such as its warnings, whether or not it is read."""
    table, vocabulary = reading.table, reading.encoder.vocabulary
    folder = cache_folder("tokens")
    if folder is None or not isinstance(vocabulary, StoredVocabulary):
        with tempfile.TemporaryDirectory() as scratch:  # The mapping outlives the file's name.
            path = pathlib.Path(scratch, "examples.arrow")
            _write(path, reading)
            return Tokenized(path)

    content = table.digest()
    path = folder / f"{_key(content, reading.settings, vocabulary)}.arrow"
    with filelock.FileLock(path.with_suffix(".lock")):  # Of several processes, one does the work.
        with contextlib.suppress(FileNotFoundError, pa.ArrowInvalid):
            examples = Tokenized(path)
            path.touch()
            _repeat_notes(examples.notes, table)
            return examples
        _remove_unused(folder)
        partial = path.with_suffix(".partial")
        try:
            _write(partial, reading)
            if table.digest() != content:
                raise ValueError(f"{table} changed while it was read. Start again.")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return Tokenized(path)


def _key(content: str, settings: str, vocabulary: StoredVocabulary) -> str:
    # An entry has only the messages that were logged as it was made.
    readers = logging.getLogger(files.__name__)
    levels = [readers.isEnabledFor(level) for level in (logging.INFO, logging.WARNING)]
    versions = sentencepiece.__version__, tokenizers.__version__
    key = hashlib.sha256(f"{content} {settings} {levels} {versions}".encode())
    for name, file in sorted(vocabulary.files.items()):
        key.update(name.encode() + file)
    # With this folder's code, no entry outlives a change to how files are read or stored.
    modules = sorted(pathlib.Path(__file__).parent.rglob("*.py"))
    for module in (*modules, pathlib.Path(spelling.__file__)):
        key.update(module.read_bytes())
    return key.hexdigest()[:32]


def _write(path: pathlib.Path, reading: Reading) -> None:
    table = reading.table
    with _recording_messages() as messages:
        notes = {"names": _names(table), "messages": messages}
        try:
            write_tokenized(path, reading.parts(), notes)
        except OSError as error:
            raise OSError(
                f"Cannot keep the tokens of {table} in {path.parent} ({error}). Make room for "
                "about three times its text, or set XDG_CACHE_HOME and TMPDIR to another disk."
            ) from error


@contextlib.contextmanager
def _recording_messages() -> Iterator[list[tuple[int, str]]]:
    messages = []

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append((record.levelno, record.getMessage()))

    readers, recorder = logging.getLogger(files.__name__), Recorder()
    readers.addHandler(recorder)
    try:
        yield messages
    finally:
        readers.removeHandler(recorder)


def _names(table: Table) -> list[str]:
    """Those that a message may have."""
    return [str(table), *map(str, table.paths)]


def _repeat_notes(notes: dict[str, Any], table: Table) -> None:
    renamed = dict(zip(notes["names"], _names(table), strict=True))
    pattern = "|".join(map(re.escape, sorted(renamed, key=len, reverse=True)))
    for level, message in notes["messages"]:
        _logger.log(level, "%s", re.sub(pattern, lambda found: renamed[found[0]], message))


def _remove_unused(folder: pathlib.Path) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
            is_entry = re.fullmatch(r"[0-9a-f]{32}\.(arrow|lock|partial)", path.name)
            if is_entry and time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
