"""Feeds the same small inputs to the installed CLU, Flax, metrax and T5X, and to us."""

import functools
import importlib.metadata

import clu.metrics
import jax
import jax.numpy as jnp
import metrax
import numpy as np
import optax
from flax import nnx

import t5x_metrics as tm
from benchmarks.timing import has_peer


def merged(metric, times):
    return jax.lax.fori_loop(1, times, lambda _, total: total.merge(metric), metric)


def accumulated(metric, times):
    return jax.lax.fori_loop(0, times, lambda _, a: a.add(metric), tm.Accumulator.create(metric))


def flax_average(values, times):
    graph, state = nnx.split(nnx.metrics.Average())

    def update(_, state):
        (metric := nnx.merge(graph, state, copy=True)).update(values=values)
        return nnx.state(metric)

    return nnx.merge(graph, jax.lax.fori_loop(0, times, update, state)).compute()


def averages(values, times):
    return {
        "ours": lambda: accumulated(tm.Average.from_model_output(values), times).compute(),
        "CLU": lambda: merged(clu.metrics.Average.from_model_output(values), times).compute(),
        "Flax": lambda: flax_average(values, times),
        "metrax": lambda: merged(metrax.Average.from_model_output(values), times).compute(),
    }


class TokenLoss:
    """The loss `w * x`, a mean over real tokens. T5X's models divide inside `loss_fn`."""

    def __init__(self, metrics):
        self._metrics = metrics

    def get_initial_variables(self, *_):
        return {"params": {"w": 1.0}}

    def loss_normalizer(self, batch):
        return (batch["x"] != 0).sum()

    def loss_fn(self, params, batch, dropout_rng):
        loss = params["w"] * batch["x"].sum()
        loss /= 1 if self._metrics is tm else self.loss_normalizer(batch)
        return loss, {"loss": self._metrics.AveragePerStep(total=loss)}


UNEVEN = {"x": np.array([[5, 0, 0, 0], [1, 1, 1, 1]], np.float32)}


def our_microbatches():
    partitioner = tm.Partitioner(devices=jax.devices()[:1])
    trainer = tm.Trainer(
        TokenLoss(tm), optimizer=optax.sgd(0.0), num_microbatches=2, partitioner=partitioner
    )
    trainer.step(UNEVEN)
    return trainer.summarize().result()["loss"].value


def t5x_microbatches():
    from t5x import metrics, train_state, trainer

    state = train_state.InferenceState.create({"params": {"w": jnp.ones(())}})
    batch = jax.tree.map(jnp.asarray, UNEVEN)
    _, found, _ = trainer.accumulate_grads_microbatched(
        TokenLoss(metrics), state, batch, jax.random.PRNGKey(0), 2
    )
    return metrics.set_step_metrics_num_steps(found, 1)["loss"].compute()


def cases():
    tokens, masked = jnp.int32(2**22), (jnp.array([1, 100]), jnp.array([1, 0]))
    rate = {"ours": lambda: accumulated(tm.TimeRate.from_model_output(tokens), 600).compute(1, 600)}
    microbatches = {"ours": our_microbatches}
    sums = {"ours": lambda: tm.Sum.from_model_output(*masked).compute()}
    half = averages(jnp.bfloat16(2.5), 1000)
    if has_peer("t5x"):
        from t5x import metrics as t5x

        total = merged(t5x.TimeRate.from_model_output(tokens), 600)
        rate["T5X"] = lambda: jax.device_get(total).replace_duration(600).compute()
        microbatches["T5X"] = t5x_microbatches
        sums["T5X"] = lambda: t5x.Sum.from_model_output(masked[0], mask=masked[1]).compute()
        steps = merged(t5x.AveragePerStep.from_model_output(jnp.bfloat16(2.5)), 1000)
        half["T5X"] = steps.compute

    def plain(name, values):
        def compute(module):
            return getattr(module, name).from_model_output(values).compute()

        return {k: functools.partial(compute, m) for k, m in [("ours", tm), ("CLU", clu.metrics)]}

    return [
        ("loss 2.5, 600 steps of 2^22 tokens", 2.5, averages(jnp.full(2**22, 2.5), 600)),
        ("the same tokens in 600 s", 2**22, rate),
        ("bfloat16 loss 2.5, 1,000 merges", 2.5, half),
        ("loss 2.3, 10^6 merges", 2.3, averages(jnp.float32(2.3), 10**6)),
        ("a token-mean loss in two uneven microbatches", 1.8, microbatches),
        ("Sum of [1, 100] with mask [1, 0]", 1, sums),
        ("Std of [1, 3]", 1, plain("Std", jnp.array([1.0, 3.0]))),
        ("LastValue of the number 0.02", 0.02, plain("LastValue", 0.02)),
    ]


def main():
    print(*(f"{n} {importlib.metadata.version(n)}" for n in ("clu", "flax", "google-metrax")))
    for title, right, libraries in cases():
        np.testing.assert_allclose(libraries["ours"](), right, rtol=1e-6)
        results = []
        for name, compute in libraries.items():
            try:
                results.append(f"{name} {float(compute()):.4g}")
            except Exception as error:
                results.append(f"{name} raises {type(error).__name__} ({str(error)[:40]})")
        print(f"{title}: right {right:.4g}; {', '.join(results)}")


if __name__ == "__main__":
    main()
