"""Which vocabulary a command's data gets."""

import os
import sys
from collections.abc import Callable

from t5x_metrics._src.cli.data.config import DataConfig
from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.models.checkpoints import find_vocabulary_file
from t5x_metrics._src.models.protocol import Model, abilities_of

NO_VOCABULARY = (
    "Files need a vocabulary, and the model has none. Set VOCABULARY to a SentencePiece `.model` "
    "file, a tokenizer.json, or a checkpoint such as google-t5/t5-small."
)


def choose_vocabulary(
    config: DataConfig, model: Model, checkpoint: str | None, load: Callable[[str], Vocabulary]
) -> Vocabulary | None:
    """VOCABULARY, or else the model's, or else the checkpoint's."""
    if isinstance(config.vocabulary, str) and config.vocabulary:
        return load(config.vocabulary)
    if config.vocabulary and not isinstance(config.vocabulary, str):
        return config.vocabulary
    if own := abilities_of(model).output_vocabulary:
        return own
    file = find_vocabulary_file(checkpoint) if checkpoint else None
    return None if file is None else load(os.fspath(file))


def stored_form(vocabulary: Vocabulary) -> Vocabulary:
    """Ours in place of one of seqio's, where they are the same, so that it can be stored."""
    if "seqio" not in sys.modules:
        return vocabulary
    from t5x_metrics._src.interop.seqio.vocabulary import from_seqio

    return from_seqio(vocabulary)
