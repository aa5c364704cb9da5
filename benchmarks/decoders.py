"""A decoder's scoring, cached decoding and LoRA step, against the rate of a bare matmul.

On a CPU the seconds are those of the processor, summed over threads, so other jobs disturb little.
"""

import functools
import time

import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import DTYPE, ON_GPU
from t5x_metrics import models

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
clock = time.perf_counter if ON_GPU else time.process_time


def measure(function, *arguments, rounds=2):
    """Returns the seconds of compiling, and of the fastest call."""
    start = clock()
    program = jax.jit(function).lower(*arguments).compile()
    compiling, times = clock() - start, []
    for _ in range(rounds):
        start = clock()
        jax.block_until_ready(program(*arguments))
        times.append(clock() - start)
    return compiling, min(times)


def matmul_rate():
    matrix = jnp.ones((2048, 2048), DTYPE)
    _, seconds = measure(jnp.dot, matrix, matrix, rounds=5)
    return 2 * 2048**3 / seconds


def report(label, times, tokens, operations):
    compiling, seconds = times
    print(
        f"{label}: compiles in {compiling:.1f} s; {tokens / seconds:.0f} tokens a second, "
        f"{operations / seconds / matmul_rate():.0%} of the matmul rate",
        flush=True,
    )


def load(name, **settings):
    model = models.DecoderModel(models.load_config(name), dtype=DTYPE, **settings)
    return model, jax.tree.map(jnp.asarray, models.load_variables(name)["params"])


def operations_of(config, params, tokens, scored):
    """Of a forward pass's products with weights."""
    layers = sum(stack.size for stack in jax.tree.leaves(params["layers"]))
    return 2 * (tokens * layers + scored * config.vocab_size * config.emb_dim)


def batch_of(rows, width, scored):
    tokens = np.random.default_rng(0).integers(100, 40_000, (rows, width + 1))
    return {
        "decoder_input_tokens": tokens[:, :-1],
        "decoder_target_tokens": tokens[:, 1:],
        "decoder_loss_weights": np.tile(np.arange(width) >= width - scored, (rows, 1)),
    }


def scoring(name, rows=16, width=96, scored=4):
    model, params = load(name)
    batch = batch_of(rows, width, scored)
    weights, targets = batch["decoder_loss_weights"], batch["decoder_target_tokens"]
    batch["decoder_target_tokens"] = np.where(weights, targets, -1)
    operations = operations_of(model.config, params, rows * width, rows * scored)
    times = measure(model.score_tokens, params, batch)
    report(f"{name} scores {rows} x {width}", times, rows * width, operations)


def decoding(name, rows, width, length):
    model, params = load(name)
    batch = batch_of(rows, width, 0) | {"decoder_prompt_lengths": np.full(rows, width)}
    tokens = rows * (width + length - 1)
    operations = operations_of(model.config, params, tokens, rows * length)
    times = measure(functools.partial(model.predict_batch, length=length), params, batch)
    report(f"{name} adds {length} to {rows} x {width}", times, rows * length, operations)


def lora_step(name, rows=8, width=64, scored=16, **settings):
    model, params = load(name, lora_rank=8, **settings)
    shapes = jax.eval_shape(model.get_initial_variables, jax.random.key(0))["params"]
    base = flax.traverse_util.flatten_dict(params)
    adapters = {
        path: jnp.full(box.value.shape, 0.01)
        for path, box in flax.traverse_util.flatten_dict(shapes).items()
        if path not in base
    }

    def loss(adapters, base, batch):
        total, _ = model.loss_fn(flax.traverse_util.unflatten_dict(base | adapters), batch, None)
        return total

    # A frozen matrix takes one product forwards, and one backwards.
    operations = 2 * operations_of(model.config, params, rows * width, rows * scored)
    times = measure(jax.value_and_grad(loss), adapters, base, batch_of(rows, width, scored))
    report(f"{name} LoRA gradient of {rows} x {width} {settings}", times, rows * width, operations)


def main():
    print(f"matmul: {matmul_rate() / 1e9:.0f} GFLOP a second")
    scoring(GPT2)
    scoring(SMOL)
    decoding(SMOL, rows=32, width=24, length=8)
    decoding(SMOL, rows=8, width=8, length=32)
    lora_step(SMOL)
    lora_step(SMOL, remat=True)


if __name__ == "__main__":
    main()
