"""A task's examples as a model takes them, in any order."""

from typing import Protocol

import numpy as np

from t5x_metrics._src.data.layouts import EncoderDecoder, Side
from t5x_metrics._src.data.source import FEATURES
from t5x_metrics._src.evaluation.examples import TextExamples
from t5x_metrics._src.evaluation.settings import Widths


class Features(Protocol):
    @property
    def digest(self) -> str:
        """Differs if any batch would."""

    @property
    def lengths(self) -> np.ndarray:
        """`[examples, 2]`: the tokens in each input and target."""

    @property
    def limits(self) -> Widths:
        """The full widths of inputs and targets."""

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        """One example in each row. Widths below `limits` leave out only padding."""


class PairFeatures:
    """An encoder-decoder's. With a `decode_length`, the targets are blank, and that wide."""

    def __init__(self, task: TextExamples, decode_length: int | None = None) -> None:
        self._task, self._hide_targets = task, decode_length is not None
        inputs, targets = (task.limits[feature] for feature in FEATURES)
        self.lengths = np.minimum(task.lengths, np.array([inputs, targets], task.lengths.dtype))
        self.limits = inputs, decode_length or targets
        settings = self.limits, self._hide_targets, task.settings.cut_start
        self.digest = f"{task.tokenized.digest} {len(task)} {settings}"

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        lengths = dict(zip(FEATURES, widths, strict=True))
        layout = EncoderDecoder(lengths, pack=False, with_lengths=self._task.tokenized.uses_id_0)
        examples = [self._task[number] for number in numbers.tolist()]
        if self._hide_targets:
            examples = [example._replace(targets=example.targets[:0]) for example in examples]
        return layout.to_batch([[example] for example in examples])


class PromptFeatures:
    """A decoder's inputs alone. Under CUT_INPUTS they leave a prediction up to half the context."""

    def __init__(self, task: TextExamples, decode_length: int) -> None:
        context = task.model.context
        self._task = task
        self._room = max(context - task.settings.room_after_prompt, context // 2, 1)
        if task.settings.cut_start is None:  # Every prompt that the context holds stays whole.
            self._room = int(np.clip(task.sizes["inputs"].max(), self._room, context))
        task.require_room(self._room)
        limit = min(task.limits["inputs"], self._room)
        self.lengths = np.minimum(task.lengths, limit)
        self.limits = int(self.lengths[:, 0].max()), decode_length
        self.digest = f"{task.tokenized.digest} {len(task)} {limit} {task.settings.cut_start}"

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        task = self._task
        rows = [[task.cut(task.tokenized[n], self._room).inputs] for n in numbers.tolist()]
        prompts = Side(rows, widths[0])
        return {"decoder_input_tokens": prompts.tokens, "decoder_prompt_lengths": prompts.lengths}
