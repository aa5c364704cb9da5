"""All that the plugin needs of T5X, against T5X itself if it is there, and else its stand-in."""

import gzip
import sys
import threading
import types

import flax.core
import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import t5x

import t5x_metrics as tm
from t5x_metrics import t5x_plugin
from t5x_metrics._src.interop.t5x import internals
from tests import logs, toy
from tests.processes import ROOT


def test_a_models_loss_factor_is_read_and_switched_off():
    class Uniform(t5x.models.DecoderOnlyModel):
        def _compute_logits(self, *args, **kwargs):
            return jnp.zeros((1, 2, 4))

    model = Uniform(None, None, None, loss_normalizing_factor=64.0)
    batch = {"decoder_target_tokens": np.ones((1, 2), int), "decoder_loss_weights": np.ones((1, 2))}
    summing = t5x_plugin.adapt_model(model)
    assert summing.loss_normalizer(batch) == 64
    assert summing.loss_fn({}, batch, None)[0] == pytest.approx(2 * np.log(4))
    assert model.loss_fn({}, batch, None)[0] == pytest.approx(2 * np.log(4) / 64)


@pytest.mark.slow
def test_t5xs_hooks_in_our_trainer_are_checked_and_checkpointed(tmp_path):
    def train(steps, metric="loss"):
        actions = {
            t5x.trainer.ActionMode.TRAIN: [t5x.trainer.TerminateOnNanAction("train")],
            "TRAIN_EVAL": [t5x.trainer.EarlyStoppingAction(("dev", metric), "min", patience=3)],
        }
        batches = [toy.batch_of(1)] * 9
        options = {"eval_period": 1, "eval_batches": {"dev": batches}, "actions": actions}
        return tm.train(toy.sgd(toy.Scale()), batches, steps, model_dir=tmp_path, **options)

    with pytest.raises(ValueError, match="metrics are: loss"):
        train(2, "los")
    train(2)
    result = train(9)
    assert (result.train_state.step, result.stopped_by) == (3, "EarlyStoppingAction")


def test_t5xs_hook_for_nan_marks_our_run_as_diverged():
    actions = {"TRAIN": [t5x.trainer.TerminateOnNanAction("train")]}
    batches = [toy.batch_of(x) for x in (1, np.nan, 1)]
    result = tm.train(toy.sgd(toy.Scale()), batches, 3, stats_period=1, actions=actions, writers=[])
    assert (result.train_state.step, result.stopped_by) == (2, "TerminateOnNanAction")
    assert result.diverged


@pytest.fixture
def arguments(tmp_path):
    optimizer = t5x.optimizers.sgd(1.0).create({"w": jnp.ones(())})
    return {
        "model": toy.Scale(),
        "train_state": t5x.train_state.FlaxOptimTrainState(optimizer),
        "partitioner": t5x.partitioning.PjitPartitioner(num_partitions=1),
        "eval_names": ["dev"],
        "summary_dir": str(tmp_path),
        "train_state_axes": jax.sharding.PartitionSpec(),
        "rng": jax.random.PRNGKey(3),
        "learning_rate_fn": lambda step: 1.0,
        "num_microbatches": 2,
        "weight_metrics_computer": t5x.trainer.WeightMetricsComputer(),
    }


def test_a_trainers_parts_are_what_it_was_given(arguments):
    with t5x.trainer.Trainer(**arguments) as trainer:
        parts = internals.parts_of(trainer)
        same = "model partitioner learning_rate_fn num_microbatches weight_metrics_computer"
        for name in same.split():
            assert getattr(parts, name) is arguments[name], name
        assert parts.state_axes is arguments["train_state_axes"]
        np.testing.assert_array_equal(parts.rng_at(5), jax.random.fold_in(arguments["rng"], 5))
        reader = threading.Thread(target=lambda: trainer.train_state)
        with parts.state_lock:
            reader.start()
            reader.join(0.2)
            assert reader.is_alive()
        reader.join()


def test_t5x_compiles_our_eval_step_and_logs_through_our_writers(arguments, tmp_path):
    halving = tm.MovingAverage.with_decay(0.5)
    model = toy.Scale(lambda w, batch, rng: {"x": halving.from_model_output(batch["x"])})
    batch = toy.batch_of(1, 2, 3, 4)
    with t5x_plugin.Trainer(**arguments | {"model": model}) as trainer:
        trainer.compile_eval({"dev": batch})
        step = internals.eval_step_of(trainer, "dev")
        assert isinstance(step, jax.stages.Compiled)
        trainer.eval({"dev": iter([batch, toy.batch_of(5, 5, 5, 5)])})
    (row,) = logs.rows(tmp_path, "training_eval/dev")
    assert row["loss"] == 15  # The model has no `eval_fn`, which T5X's own step would need.
    assert row["x"] == 3.75  # A plain mean, since batches of an evaluation have no order.
    assert row["timing/compilation_seconds"] > 0


def trained(trainer, *batches):
    """As T5X's train.py does it, which compiles on a batch of ones."""
    trainer.compile_train(jax.tree.map(np.ones_like, batches[0]))
    step = int(trainer.train_state.step)
    return toy.plain(trainer.train(iter(batches), len(batches), start_step=step).result())


class Counting(toy.Scale):
    def loss_fn(self, params, batch, dropout_rng, state):
        loss, _ = super().loss_fn(params, batch, dropout_rng)
        metrics = {"draw": tm.Average.from_model_output(jax.random.uniform(dropout_rng))}
        return loss, (metrics, {"seen": {"rows": state["seen"]["rows"] + len(batch["x"])}})


@pytest.mark.slow
def test_our_step_updates_t5xs_state_and_a_restart_rolls_the_logs_back(arguments, tmp_path):
    mutables = flax.core.freeze({"seen": {"rows": jnp.zeros(())}})
    state = arguments["train_state"].replace_flax_mutables(mutables)
    arguments |= {"model": Counting(), "train_state": state}
    with t5x_plugin.Trainer(**arguments) as trainer:
        logged = trained(trainer, toy.batch_of(*range(8)), toy.batch_of(*[1] * 8))
        saved = jax.device_get(trainer.train_state)
        trainer.train(iter([toy.batch_of(*range(8))]), 1).result()
    assert (saved.step, saved.params["w"], saved.flax_mutables["seen"]["rows"]) == (2, -35, 16)
    assert logged["loss"] == (1 * 28 - 27 * 8) / 2
    assert logged["weight_update_rms/w"] == (28 + 8) / 2
    keys = [jax.random.split(jax.random.fold_in(arguments["rng"], step)) for step in (0, 1)]
    draws = [jax.random.uniform(key) for of_step in keys for key in of_step]
    assert logged["draw"] == pytest.approx(np.mean(draws))

    assert [row["step"] for row in logs.rows(tmp_path)] == [2, 3]
    t5x_plugin.Trainer(**arguments | {"train_state": saved}).close()
    assert [row["step"] for row in logs.rows(tmp_path)] == [2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "share_of_ones"),
    [("NUM_REAL_TARGET_TOKENS", 1 / 4), ("AVERAGE_PER_SEQUENCE", 1 / 2)],
)
def test_a_t5x_models_factor_is_counted_on_the_whole_batch(arguments, factor, share_of_ones):
    class Coin(t5x.models.DecoderOnlyModel):
        def _compute_logits(self, params, batch, *args, **kwargs):
            shape = (*batch["decoder_target_tokens"].shape, 2)
            return jnp.broadcast_to(jnp.stack([0.0, params["w"]]), shape)

    batch = {
        "decoder_target_tokens": np.array([[1, 0, 0], [0, 0, 0]] * 4),
        "decoder_loss_weights": np.array([[1, 0, 0], [1, 1, 1]] * 4, np.float32),
    }
    model = Coin(None, None, None, loss_normalizing_factor=factor)
    with t5x_plugin.Trainer(**arguments | {"model": model}) as trainer:
        logged = trained(trainer, batch)
    loss, gradient = np.log(1 + np.e) - share_of_ones, np.e / (1 + np.e) - share_of_ones
    assert [logged["loss"], logged["cross_ent_loss"]] == pytest.approx([loss] * 2, rel=1e-5)
    assert trainer.train_state.params["w"] == pytest.approx(1 - gradient, rel=1e-5)


@pytest.mark.slow
def test_a_model_that_declares_nothing_is_probed_on_the_first_real_batch(arguments):
    class Mean:
        def loss_fn(self, params, batch, dropout_rng):
            weights = batch["decoder_loss_weights"]
            return (params["w"] * batch["x"] * weights).sum() / weights.sum(), {}

    batch = {
        "x": np.array([[8, 0, 0], [2, 2, 2]] * 4, np.float32),
        "decoder_loss_weights": np.array([[1, 0, 0], [1, 1, 1]] * 4, np.float32),
    }
    with t5x_plugin.Trainer(**arguments | {"model": Mean()}) as trainer:
        trained(trainer, batch)
    assert trainer.train_state.params["w"] == 1 - 3.5


@pytest.mark.slow
def test_a_t5x_model_may_give_a_loss_that_joins_rows(arguments):
    class Spread(t5x.models.DecoderOnlyModel):
        def forward_fn(self, params, batch, dropout_rng):
            return params["w"] * batch["x"]

        def batch_loss_fn(self, params, outputs, batch, example_ids):
            return outputs.std(), {"last_id": tm.Max.from_model_output(example_ids)}

    model, x = Spread(None, None, None, loss_normalizing_factor=64.0), np.arange(8.0) ** 2
    with t5x_plugin.Trainer(**arguments | {"model": model}) as trainer:
        values = toy.plain(trainer.eval({"dev": iter([toy.batch_of(*x)] * 2)})["dev"])
        trained(trainer, toy.batch_of(*x))
    assert (values["loss"], values["last_id"]) == pytest.approx((x.std(), 15))
    assert trainer.train_state.params["w"] == pytest.approx(1 - x.std())


def test_a_stop_holds_against_a_later_hook(arguments):
    with t5x_plugin.Trainer(**arguments) as trainer:
        decisions = []
        for trainer.stop_training in (False, True, False):
            decisions.append(trainer.stop_training)
    assert decisions == [False, True, True]


def train(trainer_cls, concurrent_metrics=True, actions=None):
    """Has the arguments of T5X's `train` that matter to the plugin."""
    return trainer_cls, concurrent_metrics


class OtherTrainer(t5x.trainer.Trainer):
    def __init__(self, experts=1, **arguments):
        super().__init__(**arguments)


@pytest.fixture
def configured(monkeypatch):
    """Parses a user's bindings and then the plugin's file, and calls `train` as T5X's does."""
    script = types.ModuleType("__main__")
    script.train, script.OtherTrainer = train, OtherTrainer
    monkeypatch.setitem(sys.modules, "__main__", script)

    def parse(bindings):
        imports = ["import __main__ as script", "from t5x import trainer"]
        imports = ["from __gin__ import dynamic_registration", *imports]
        gin.parse_config([*imports, "from t5x_metrics import training", *bindings])
        gin.parse_config((ROOT / "configs/t5x_plugin.gin").read_text())
        return gin.get_configurable(train)()

    gin.clear_config()
    known = dict(gin.config._REGISTRY.items())
    yield parse
    gin.clear_config()
    # Left registered, they would make `Trainer` and `train` ambiguous in later tests.
    for selector, added in list(gin.config._REGISTRY.items()):
        if selector not in known:
            gin.config._REGISTRY.pop(selector)
            gin.config._INVERSE_REGISTRY.pop(added.wrapped, None)


@pytest.mark.slow
def test_the_gin_file_keeps_t5xs_bindings_and_shows_our_hooks_the_steps(
    arguments, configured, tmp_path
):
    del arguments["num_microbatches"]
    trainer_cls, concurrent_metrics = configured(
        [
            "trainer.Trainer.num_microbatches = 2",
            "GUARD = @training.NonFiniteGuard()",
            "script.train.actions = {'TRAIN': [%GUARD, @training.ProfilerAction()]}",
            f"training.ProfilerAction.log_dir = '{tmp_path}'",
            "training.ProfilerAction.first_step = 2",
            "training.ProfilerAction.num_steps = 1",
        ]
    )
    assert concurrent_metrics is False
    with trainer_cls(**arguments) as trainer:
        assert internals.parts_of(trainer).num_microbatches == 2
        logged = trained(trainer, *(toy.batch_of(*[x] * 8) for x in (1, np.nan, 2)))
    assert (trainer.train_state.step, trainer.train_state.params["w"]) == (3, 1 - 8 - 16)
    assert logged["non_finite/count"] == 1
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    text = gzip.decompress(trace.read_bytes()).decode()
    assert [step for step in range(4) if f'"step_num":"{step}"' in text] == [2]


def test_a_config_of_another_trainer_is_refused(arguments, configured):
    trainer_cls, _ = configured(["script.OtherTrainer.experts = 8"])
    with pytest.raises(ValueError, match=r"uses OtherTrainer, which t5x_plugin\.gin would replace"):
        trainer_cls(**arguments)
