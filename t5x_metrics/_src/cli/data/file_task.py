"""How one file's texts become tokens, by the macros and the kind of model."""

import dataclasses
import functools

from t5x_metrics._src.cli.data.config import DataConfig, is_chat, reader_for, scorer_for
from t5x_metrics._src.data.encoders import Apart, Chat, Encoder, Joined
from t5x_metrics._src.data.files import lines
from t5x_metrics._src.data.files.tables import File, Table
from t5x_metrics._src.data.rewrites import (
    Rewrite,
    RightChoiceOnly,
    Shots,
    UpToLastReply,
)
from t5x_metrics._src.data.tokenized import Reading, Tokenized, tokenize
from t5x_metrics._src.data.vocabulary import Vocabulary, require_row_for
from t5x_metrics._src.models.protocol import Abilities

_OF_DOCUMENTS = ("perplexity", "bits_per_byte")


class FileTask:
    """Checks the settings and that the file is there, and reads no row yet."""

    def __init__(
        self, file: File, config: DataConfig, model: Abilities, vocabulary: Vocabulary
    ) -> None:
        _check_for_model(config, model)
        self.config = config = _for_plain_text(config, file) if config.objective else config
        self.reader = reader_for(config)
        self.table = self.reader.open(file)
        self._vocab_size = model.vocab_size
        self.encoder: Encoder
        if not model.is_decoder_only:
            self.encoder = Apart(vocabulary)
        elif is_chat(config):
            self.encoder = Chat(vocabulary)
        else:
            self.encoder = Joined(vocabulary, config.target_separator)

    def for_training(self) -> Tokenized:
        rewrite: Rewrite | None = None
        if self.config.messages:
            rewrite = UpToLastReply()
        elif self.config.choices:
            rewrite = RightChoiceOnly()
        return self._tokenize(rewrite, trained=True)

    def for_evaluation(self) -> Tokenized:
        rewrite: Rewrite | None = self._shots
        if self.config.messages and self.config.target_template is not None:
            rewrite = UpToLastReply(shortens_input=True)
        examples = self._tokenize(rewrite, trained=False)
        scorer = scorer_for(self.config, self.reader)
        has_targets = self.config.target_template is not None
        if examples.has_choices or (has_targets and scorer.needs & {"score", "is_greedy"}):
            per_byte = "bits_per_byte" in scorer.named
            examples.require_scorable(
                self.encoder.vocabulary, self.table.name_of, per_byte=per_byte
            )
        return examples

    def default_stop(self) -> tuple[str, ...]:
        """Left alone, a base model invents the next shot. A chat's turn ends by its id."""
        return (self._shots.between,) if isinstance(self.encoder, Joined) and self._shots else ()

    def _tokenize(self, rewrite: Rewrite | None, *, trained: bool) -> Tokenized:
        cuts = bool(self.config.task_feature_lengths or self.config.cut_inputs)
        reading = Reading(
            self.table, self.reader, self.encoder, not trained, rewrite, trained, cuts
        )
        examples = tokenize(reading)
        texts = f"The texts of {self.table}"
        require_row_for(examples.highest_id, self.encoder.vocabulary, self._vocab_size, of=texts)
        return examples

    @functools.cached_property
    def _shots(self) -> Shots | None:
        config = self.config
        if not config.num_shots:
            return None
        if config.target_template is None and not config.shots_file:
            raise ValueError("NUM_SHOTS needs solved examples. Set SHOTS_FILE.")
        # `infer` reads no targets of its own.
        targets = config.target_template or config.shots_target_template
        reader = reader_for(dataclasses.replace(config, target_template=targets))
        file = config.shots_file or config.train_file
        solved = reader.read(reader.open(file) if file else self.table)
        separator = None if is_chat(config) else config.target_separator
        return Shots(solved, config.num_shots, config.random_seed, separator)


def _check_for_model(config: DataConfig, model: Abilities) -> None:
    if not model.is_decoder_only and (is_chat(config) or config.objective == "language_model"):
        raise ValueError(
            f"CHAT, MESSAGES and the OBJECTIVE 'language_model' are for decoder-only models, and "
            f"{model.name} is none. Use templates, or the OBJECTIVE 'span_corruption'."
        )
    if model.is_decoder_only and config.objective == "span_corruption":
        raise ValueError("Span corruption is for T5. Set the OBJECTIVE 'language_model'.")
    if config.objective and (is_chat(config) or config.choices or config.num_shots):
        raise ValueError(
            "OBJECTIVE is for plain text. Unset CHAT, MESSAGES, CHOICES and NUM_SHOTS."
        )
    if config.messages and config.num_shots:
        raise ValueError("MESSAGES holds whole chats. Put the shots in there, and unset NUM_SHOTS.")
    if config.shots_file and not config.num_shots:
        raise ValueError("SHOTS_FILE is set, and NUM_SHOTS is not. Set how many to draw.")


def _for_plain_text(config: DataConfig, file: File) -> DataConfig:
    """The text, which either template may name, is a target with no input."""
    templates = [
        getattr(config, name)
        for name in ("input_template", "target_template")
        if getattr(config, name) not in (None, "", getattr(DataConfig, name))
    ]
    if len(templates) > 1:
        raise ValueError("With an OBJECTIVE, each row has one text. Set only TARGET_TEMPLATE.")
    default = "{inputs}" if Table(file).format is lines.TEXT else "{text}"
    has_metrics = list(config.metrics or ()) != list(DataConfig.metrics or ())
    return dataclasses.replace(
        config,
        input_template="",
        target_template=templates[0] if templates else default,
        metrics=config.metrics if has_metrics else _OF_DOCUMENTS,
    )
