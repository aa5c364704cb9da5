"""T5 under the trainer's model protocol."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from t5x_metrics._src.base.arguments import require_count, require_instance, require_number
from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.models.decoding import beam_search, sample
from t5x_metrics._src.models.loss import cross_entropy, token_metrics
from t5x_metrics._src.models.segments import (
    decoder_inputs,
    encoder_inputs,
    target_ids,
    target_weights,
)
from t5x_metrics._src.models.t5.config import T5Config
from t5x_metrics._src.models.t5.network import T5, Encoded
from t5x_metrics._src.models.t5.products import BLOCK, on_cpu

_Batch = Mapping[str, jax.Array]
_REAL_TOKENS, _ALL_TOKENS = "NUM_REAL_TARGET_TOKENS", "NUM_TOTAL_TARGET_TOKENS"


class _FirstStep(NamedTuple):
    """What the decoder gives for the start token, which scoring computes anyway."""

    logits: jax.Array
    cache: PyTree


class T5Model:
    """T5 1.0 or 1.1, on batches from seqio's `EncDecFeatureConverter`, packed or not.

    Args:
      config: the network's sizes.
      vocabulary: such as one of seqio's, for text tasks and the id that ends decoding (else 1).
      dtype: of the activations, "float32" or "bfloat16". Parameters and logits are float32.
      dropout_rate: in training.
      z_loss: the factor of `log(Z)^2`, which keeps the logits from drifting.
      label_smoothing: the probability moved from each target to the other tokens.
      loss_normalizing_factor: divides the batch's loss: `None`, a number,
        "NUM_REAL_TARGET_TOKENS" or "NUM_TOTAL_TARGET_TOKENS".
      task_names: a mixture's tasks, for the `per_task/...` metrics.
      beam_size: above 1, predictions come from a beam search.
      length_penalty: the search maximises `log-likelihood / tokens ** length_penalty`.
      temperature: above 0, predictions are sampled from the logits divided by it.
      sampling_seed: with an example's number, it decides that example's sample.

    >>> model = T5Model(T5Config(8, 4, 1, 4, 4, num_encoder_layers=1, num_decoder_layers=1))
    >>> params = jax.jit(model.get_initial_variables)(jax.random.key(0))["params"]
    >>> tokens = jnp.array([[5, 6, 1]])
    >>> batch = {"encoder_input_tokens": tokens, "decoder_input_tokens": jnp.zeros((1, 4), int)}
    >>> jax.jit(model.predict_batch)(params, batch).shape
    (1, 4)
    """

    takes_any_layout = True

    def __init__(
        self,
        config: T5Config,
        vocabulary: Vocabulary | None = None,
        *,
        dtype: Any = "float32",
        dropout_rate: float = 0.0,
        z_loss: float = 0.0,
        label_smoothing: float = 0.0,
        loss_normalizing_factor: float | str | None = _REAL_TOKENS,
        task_names: Sequence[str] = (),
        beam_size: int = 1,
        length_penalty: float = 1.0,
        temperature: float = 0.0,
        sampling_seed: int = 0,
    ) -> None:
        require_count("beam_size", beam_size)
        require_number("length_penalty", length_penalty)
        require_number("temperature", temperature)
        require_count("sampling_seed", sampling_seed, least=0)
        if beam_size > 1 and temperature:
            raise ValueError("Beam search does not sample. Set BEAM_SIZE or TEMPERATURE, not both.")
        require_instance("config", config, T5Config)
        require_number("dropout_rate", dropout_rate, below=1)
        require_number("z_loss", z_loss)
        require_number("label_smoothing", label_smoothing, below=1)
        if dtype not in ("float32", "bfloat16", jnp.float32, jnp.bfloat16):
            raise ValueError(f"`dtype` must be 'float32' or 'bfloat16', not {dtype!r}.")
        factor: Any = loss_normalizing_factor
        factor = factor.upper() if isinstance(factor, str) else factor
        is_constant = isinstance(factor, numbers.Real) and float(factor) > 0
        if not is_constant and factor not in (None, _REAL_TOKENS, _ALL_TOKENS):
            raise ValueError(
                f"`loss_normalizing_factor` must be None, a positive number, {_REAL_TOKENS!r} or "
                f"{_ALL_TOKENS!r}, not {loss_normalizing_factor!r}."
            )
        self.config = config
        self.input_vocabulary = self.output_vocabulary = vocabulary
        self.task_names = tuple(task_names)
        self._network = T5(config, jnp.dtype(dtype), dropout_rate)
        self._z_loss, self._label_smoothing, self._factor = z_loss, label_smoothing, factor
        self._beam_size, self._length_penalty = beam_size, length_penalty
        self._temperature, self._sampling_seed = temperature, sampling_seed

    def get_initial_variables(
        self, rng: jax.Array, input_shapes: PyTree = None, input_types: PyTree = None
    ) -> Mapping[str, PyTree]:
        """Returns random parameters, boxed with their logical axes."""
        return self._network.init({"params": rng}, *[jnp.ones((1, 1), jnp.int32)] * 4)

    def loss_fn(
        self, params: PyTree, batch: _Batch, dropout_rng: jax.Array | None
    ) -> tuple[jax.Array, dict[str, Any]]:
        """Returns the loss summed over target tokens, and T5X's standard metrics."""
        logits, weights = self._logits(params, batch, dropout_rng), target_weights(batch)
        losses, log_z = cross_entropy(logits, target_ids(batch), self._label_smoothing)
        z_losses = self._z_loss * jnp.square(log_z)
        metrics = token_metrics(batch, logits, weights, losses, z_losses, self.task_names)
        return metrics["loss"].total, metrics

    def loss_normalizer(self, batch: _Batch) -> Any:
        """Returns the divisor of a whole batch's loss."""
        if self._factor == _REAL_TOKENS:
            return target_weights(batch).sum()
        return batch["decoder_target_tokens"].size if self._factor == _ALL_TOKENS else self._factor

    def score_batch(self, params: PyTree, batch: _Batch) -> jax.Array:
        """Returns each row's log-likelihood of its targets."""
        return _log_likelihoods(self._logits(params, batch, None), batch)

    def predict_batch(
        self, params: PyTree, batch: _Batch, example_ids: jax.Array | None = None
    ) -> jax.Array:
        """Decodes unpacked rows, up to the length of `decoder_input_tokens`.

        `example_ids` seed each row's sample, and are by default the rows' numbers.
        """
        tokens, _ = self.predict_batch_with_aux(params, batch, example_ids)
        return tokens

    def predict_batch_with_aux(
        self, params: PyTree, batch: _Batch, example_ids: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns the predictions, and their log-likelihoods as `scores`."""
        length = batch["decoder_input_tokens"].shape[1]
        encoded = self._encode(params, batch, queries=length * self._beam_size)
        return self._predict(params, encoded, length, example_ids)

    def predict_and_score_batch(
        self, params: PyTree, batch: _Batch, length: int, example_ids: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array], jax.Array]:
        """Returns predictions of up to `length` tokens, their aux values and the targets' scores.

        It runs the encoder once for both, and the decoder's start token too.
        """
        inputs = decoder_inputs(batch)
        encoded = self._encode(params, batch, queries=length * self._beam_size + inputs.shape[1])
        decoded: Any = self._network.apply(
            {"params": params}, encoded, inputs, jnp.ones_like(inputs), method=T5.decode
        )
        logits, cache = decoded
        first = _FirstStep(logits[:, 0], jax.tree.map(lambda x: x[:, :, :1], cache))
        tokens, aux = self._predict(params, encoded, length, example_ids, first)
        return tokens, aux, _log_likelihoods(logits, batch)

    def _encode(self, params: PyTree, batch: _Batch, queries: int) -> Any:
        if "encoder_segment_ids" in batch:
            raise ValueError("Cannot decode a packed batch. Convert features with `pack=False`.")
        inputs, segments = encoder_inputs(batch)
        return self._network.apply({"params": params}, inputs, segments, queries, method=T5.encode)

    def _predict(
        self,
        params: PyTree,
        encoded: Encoded,
        length: int,
        example_ids: jax.Array | None,
        first: _FirstStep | None = None,
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        size, beams = len(encoded.segments), self._beam_size
        apply, variables = self._network.apply, {"params": params}
        context, cache = apply(variables, encoded, length, beams, method=T5.start_decoding)
        if length > 2 * BLOCK and on_cpu():  # Long enough to repay a transposed copy.
            decoder = jax.tree.map(lambda x: x.T.astype(self._network.dtype), params["decoder"])
            variables["transposed"] = {"decoder": decoder}
        next_logits: Any = functools.partial(apply, variables, context, method=T5.decode_token)
        eos_id = self._eos_id()
        if beams > 1:
            penalty = self._length_penalty
            tokens, scores = beam_search(next_logits, cache, (size, beams), length, eos_id, penalty)
        else:
            key_of = functools.partial(jax.random.fold_in, jax.random.key(self._sampling_seed))
            keys = jax.vmap(key_of)(jnp.arange(size) if example_ids is None else example_ids)
            first_logits = None
            if first is not None:
                first_logits = first.logits
                cache = jax.tree.map(lambda room, x: room.at[:, :, :1].set(x), cache, first.cache)
            tokens, scores = sample(
                next_logits, cache, keys, length, eos_id, self._temperature, first_logits
            )
        return tokens, {"scores": scores}

    def _eos_id(self) -> int:
        vocabulary = self.output_vocabulary
        return 1 if vocabulary is None or vocabulary.eos_id is None else vocabulary.eos_id

    def _logits(self, params: PyTree, batch: _Batch, dropout_rng: jax.Array | None) -> Any:
        inputs = decoder_inputs(batch)
        return self._network.apply(
            {"params": params},
            *encoder_inputs(batch),
            inputs,
            # Padding comes last, so the causal mask hides it from an unpacked row's tokens.
            batch.get("decoder_segment_ids", jnp.ones(inputs.shape, jnp.int32)),
            rngs=None if dropout_rng is None else {"dropout": dropout_rng},
        )


def _log_likelihoods(logits: jax.Array, batch: _Batch) -> jax.Array:
    losses, _ = cross_entropy(logits, target_ids(batch))
    return -(losses * target_weights(batch)).sum(axis=-1)
