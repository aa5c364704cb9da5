"""A T5X user's own code."""

import clu.metrics
import jax
import jax.numpy as jnp
import t5x.models

import t5x_metrics as tm
from tests import tiny_tasks


def vocabulary():
    return tiny_tasks.VOCABULARY


class Instrumented(t5x.models.EncoderDecoderModel):
    """Adds our metrics, CLU's, and mutable state that counts the rows seen."""

    def get_initial_variables(self, *args, **kwargs):
        variables = super().get_initial_variables(*args, **kwargs)
        axes = {"rows_axes": t5x.train_state.flax_partitioning.AxisMetadata(names=())}
        return variables.copy({"seen": {"rows": jnp.zeros(())}, "seen_axes": axes})

    def loss_fn(self, params, batch, dropout_rng, flax_mutables):
        loss, metrics = super().loss_fn(params, batch, dropout_rng)
        rows = len(batch["decoder_target_tokens"])
        draw = 0.0 if dropout_rng is None else jax.random.uniform(dropout_rng)
        seen = flax_mutables["seen"]["rows"] + rows
        metrics |= {
            "rows": tm.AveragePerStep.from_model_output(rows),
            "rows_per_second": tm.TimeRate.from_model_output(rows),
            "many": clu.metrics.Average(total=jnp.float32(2.5 * 2**28), count=jnp.int32(2**28)),
            "draws": tm.Std.from_model_output(draw),
            "seen": tm.Max(seen),
        }
        return loss, (metrics, {"seen": {"rows": seen}})

    def eval_fn(self, params, batch, flax_mutables):
        loss, (metrics, _) = self.loss_fn(params, batch, None, flax_mutables)
        return loss, metrics


def nan_at_step_3(step):
    return jnp.where(step == 2, jnp.nan, 0.01)
