import itertools

import pytest

from tests import tiny_text


@pytest.fixture
def tokenized(tmp_path):
    numbers = itertools.count()

    def make(pairs, vocabulary=None):
        return tiny_text.tokenized(tmp_path / f"{next(numbers)}.arrow", pairs, vocabulary)

    return make


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
