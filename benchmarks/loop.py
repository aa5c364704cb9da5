"""The `train` command's loop, with data, metrics and writers, against a bare jitted step."""

import functools
import itertools
import json
import pathlib
import tempfile
import time

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
import numpy as np

import t5x_metrics as tm
from benchmarks.timing import DTYPE, seconds, show
from t5x_metrics import cli

DEMO = ["--gin_file=demo.gin", "--gin.EVAL_SPLIT=None", f"--gin.ACTIVATION_DTYPE={DTYPE}"]
LARGE = ["--gin_file=t5_1_1_small.gin", "--gin.T5Config.vocab_size=32128"]
LARGE += ["--gin.T5Config.head_dim=64", "--gin.BATCH_SIZE=8", "--gin.NUM_MICROBATCHES=1"]
LARGE += ["--gin.TASK_FEATURE_LENGTHS={'inputs': 64, 'targets': 64}", "--gin.DROPOUT_RATE=0.0"]


def bare_step(trainer):
    """The same gradient and update. The compiler drops the model's unused metrics."""
    model, count, optimizer = trainer.model, trainer.num_microbatches, trainer.optimizer
    differentiate = jax.value_and_grad(lambda p, b, n: model.loss_fn(p, b, None)[0] / n)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, batch):
        tokens = model.loss_normalizer(batch)

        def add(total, part):
            return jax.tree.map(jnp.add, total, differentiate(state.params, part, tokens)), None

        if count == 1:
            loss, gradients = differentiate(state.params, batch, tokens)
        else:
            parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
            zeros = jax.tree.map(jnp.zeros_like, (0.0, state.params))
            (loss, gradients), _ = jax.lax.scan(add, zeros, parts)
        rate = optimizer.schedule()(state.step)
        return optimizer.apply(state, gradients, loss, rate).state, loss

    return step


class Turns:
    """Stands in for an evaluation, to run bare steps between the loop's logging windows."""

    task_names = ("bare",)

    def __init__(self, trainer, first_batches):
        self._step, self._batches = bare_step(trainer), jax.device_put(first_batches)
        params = nn.unbox(jax.jit(trainer.model.get_initial_variables)(jax.random.PRNGKey(0)))
        optimizer = trainer.optimizer
        opt_state = optimizer.init(params["params"], optimizer.schedule()(jnp.int32(0)))
        self._state = tm.TrainState(jnp.int32(0), params["params"], opt_state, {}, jnp.int32(0))
        self.first_loss = np.mean(self._run())
        self.loop, self.bare, self._left = [], [], time.perf_counter()

    def __call__(self, train_state, step, on_batch):
        self.loop.append(time.perf_counter() - self._left)
        self.bare.append(seconds(self._run))
        self._left = time.perf_counter()
        return {}

    def _run(self):
        losses = []
        for batch in self._batches:
            self._state, loss = self._step(self._state, batch)
            losses.append(loss)
        return jax.block_until_ready((losses, self._state))[0]


def measure(trainer, batches, model_dir, window, rounds, **_):
    first = list(itertools.islice(batches, window))
    turns = Turns(trainer, first)
    result = tm.train(
        trainer,
        itertools.chain(first, batches),
        window * (rounds + 1),
        model_dir=model_dir,
        stats_period=window,
        eval_period=window,
        inference_eval=turns,
    )
    logged = pathlib.Path(model_dir, "train/metrics.jsonl").read_text().partition("\n")[0]
    np.testing.assert_allclose(json.loads(logged)["loss"], turns.first_loss, rtol=2e-3)
    loop, bare = np.array(turns.loop[1:]), np.array(turns.bare[1:])  # The first one compiles.
    show("bare step", 1e3 * bare / window, " ms")
    show("the loop is slower by", 100 * (loop / bare - 1), "%")
    return result


def main():
    for name, flags, window, rounds in [("demo", [], 50, 21), ("flan-t5-small", LARGE, 3, 41)]:
        print(f"{name} shape, logging every {window} steps:")
        gin.clear_config()
        with tempfile.TemporaryDirectory() as folder:
            config = pathlib.Path(folder, "loop.gin")
            config.write_text(
                "from __gin__ import dynamic_registration\n"
                "from benchmarks import loop\n"
                "from t5x_metrics import cli\n"
                "cli.run_training.train_fn = @loop.measure\n"
                f"loop.measure.window = {window}\nloop.measure.rounds = {rounds}\n"
            )
            paths = [f"--gin_file={config}", f"--gin.MODEL_DIR={folder}/run"]
            assert cli.main(["train", *DEMO, *flags, *paths]) == 0


if __name__ == "__main__":
    main()
