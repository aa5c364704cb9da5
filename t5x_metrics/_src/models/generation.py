"""What a checkpoint's `generation_config.json` asks of decoding, as transformers reads it.

Its sampling and its length limit are not read: the model's arguments and the data's set those.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from t5x_metrics._src.base.arguments import require_count, require_number
from t5x_metrics._src.models.family import GENERATION, Description

# With any other value but null, each of these would change a prediction.
_REFUSED: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_bos_token_to_be_generated": False,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}


@dataclasses.dataclass(frozen=True)
class Generation:
    """The keys that are obeyed, with transformers' defaults.

    Attributes:
      refused: the other keys that are set, and would change a prediction.
    """

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False
    renormalize_logits: bool = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    suppress_tokens: Sequence[int] = ()
    refused: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_number("repetition_penalty", self.repetition_penalty)
        if not self.repetition_penalty:
            raise ValueError(
                "`repetition_penalty` (REPETITION_PENALTY) must be above 0. 1 is none."
            )
        for name in ("no_repeat_ngram_size", "min_length", "min_new_tokens"):
            require_count(name, getattr(self, name) or 0, least=0)

    def require_all_obeyed(self) -> None:
        """Only decoding calls this, since training and scoring do not depend on those keys."""
        if self.refused:
            raise ValueError(
                f"The checkpoint's generation_config.json sets `{'`, `'.join(self.refused)}`, "
                "which decoding would not obey. To decode without, set `generation_config` "
                f"(GENERATION_CONFIG) to {dict.fromkeys(self.refused)}."
            )

    def adjusted(
        self,
        logits: jax.Array,
        prompt: jax.Array,
        written: jax.Array,
        count: jax.Array,
        eos_ids: Sequence[int],
    ) -> jax.Array:
        """Takes one row's next logits. -1 pads `prompt` at its start, and `written` at its end."""
        text, nowhere = jnp.concat([prompt, written]), len(logits)
        ids = jnp.where(text < 0, nowhere, text)
        if (penalty := self.repetition_penalty) != 1:
            seen = logits.at[ids].get(mode="clip")
            lower = jnp.where(seen < 0, seen * penalty, seen / penalty)
            logits = logits.at[ids].set(lower, mode="drop")

        banned = [jnp.array(self.suppress_tokens, jnp.int32)] if self.suppress_tokens else []
        if size := self.no_repeat_ngram_size:
            padded = jnp.pad(text, (size - 1, 0), constant_values=-1)
            before = padded[jnp.arange(len(text))[:, None] + jnp.arange(size - 1)]
            last = jax.lax.dynamic_slice_in_dim(padded, len(prompt) + count, size - 1)
            banned.append(jnp.where(((before == last) & (before >= 0)).all(axis=1), ids, nowhere))
        if self.min_length or self.min_new_tokens:
            of_whole_text = self.min_length - (prompt >= 0).sum()
            least = of_whole_text if self.min_new_tokens is None else self.min_new_tokens
            banned.append(jnp.where(count < least, jnp.array(eos_ids, jnp.int32), nowhere))
        return logits.at[jnp.concat(banned)].set(-jnp.inf, mode="drop") if banned else logits


_OBEYED = [field.name for field in dataclasses.fields(Generation) if field.name != "refused"]
_KEYS = [*_OBEYED, *_REFUSED]


def generation_keys(description: Description) -> dict[str, Any] | None:
    """A checkpoint from before there was a `generation_config.json` has them in `config.json`."""
    given = description.get(GENERATION) or description
    return {key: given[key] for key in _KEYS if given.get(key) is not None} or None


def generation_of(
    of_checkpoint: Mapping[str, Any] | None, changes: Mapping[str, Any] | None, **arguments: Any
) -> Generation:
    """`changes` replace the checkpoint's keys, and `arguments` that are not `None` replace both."""
    if not isinstance(changes, Mapping | None) or not set(changes or ()) <= set(_KEYS):
        raise ValueError(
            f"`generation_config` (GENERATION_CONFIG) must be a dict with keys among {_OBEYED}, "
            f"not {changes!r}."
        )
    given = {**(of_checkpoint or {}), **(changes or {})}
    given |= {key: value for key, value in arguments.items() if value is not None}
    given = {key: value for key, value in given.items() if value is not None}
    refused = [key for key, neutral in _REFUSED.items() if given.get(key, neutral) != neutral]
    if given.get("early_stopping") == "never" and given.get("num_beams") not in (None, 1):
        refused.append("early_stopping")
    obeyed = {key: given[key] for key in _OBEYED if key in given}
    return Generation(**obeyed, refused=tuple(refused))
