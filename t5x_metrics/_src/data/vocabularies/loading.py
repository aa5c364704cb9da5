"""Finds a folder's vocabulary, and reads it."""

from etils import epath

from t5x_metrics._src.data.vocabularies import sentence_piece, tokenizer_json
from t5x_metrics._src.data.vocabulary import StoredVocabulary


def vocabulary_file(folder: epath.Path) -> epath.Path | None:
    """Of both kinds, SentencePiece's is what a T5 was trained with, unless tokens were added."""
    model, definition = folder / sentence_piece.FILE, folder / tokenizer_json.FILE
    if not definition.exists():
        return model if model.exists() else None
    if not model.exists():
        return definition
    pieces = sentence_piece.size_of(model)
    return definition if tokenizer_json.has_tokens_beyond(definition, pieces) else model


def vocabulary_from(file: epath.Path) -> StoredVocabulary:
    if file.suffix == ".json":
        return tokenizer_json.TokenizerJson.load(file)
    return sentence_piece.SentencePiece.load(file)
