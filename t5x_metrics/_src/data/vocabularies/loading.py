"""Finds a folder's vocabulary, and reads it."""

from etils import epath

from t5x_metrics._src.data.vocabularies import sentence_piece, tokenizer_json
from t5x_metrics._src.data.vocabulary import StoredVocabulary


def vocabulary_file(folder: epath.Path) -> epath.Path | None:
    """Of both kinds, SentencePiece's is the one that a T5 was trained with."""
    paths = (folder / name for name in (sentence_piece.FILE, tokenizer_json.FILE))
    return next((path for path in paths if path.exists()), None)


def vocabulary_from(file: epath.Path) -> StoredVocabulary:
    if file.suffix == ".json":
        return tokenizer_json.TokenizerJson.load(file)
    return sentence_piece.SentencePiece.load(file)
