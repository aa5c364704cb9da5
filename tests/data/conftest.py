import itertools

import pytest

from t5x_metrics._src.data.tokenized import Tokenized, write_tokenized
from tests import tiny_text


@pytest.fixture
def tokenized(tmp_path):
    numbers = itertools.count()

    def make(pairs, vocabulary=None):
        path = tmp_path / f"{next(numbers)}.arrow"
        write_tokenized(path, pairs, vocabulary or tiny_text.vocabulary(), None)
        return Tokenized(path)

    return make
