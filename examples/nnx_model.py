"""Trains an NNX module with BatchNorm and dropout: is a point inside the circle?

Run it with:  python examples/nnx_model.py runs/circle
"""

import sys

import numpy as np
import optax
from flax import nnx

import t5x_metrics as tm


class Network(nnx.Module):
    def __init__(self, rngs, dropout_rate=0.1):
        self.hidden = nnx.Linear(2, 32, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout_rate, rngs=rngs)
        self.out = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, points):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(points)))))


def loss_fn(network, batch):
    logits, labels = network(batch["points"]), batch["labels"]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return loss, {"accuracy": tm.Accuracy.from_model_output(logits=logits, labels=labels)}


def batches(seed):
    rng = np.random.default_rng(seed)
    while True:
        points = rng.normal(size=(64, 2)).astype(np.float32)
        is_inside = (points**2).sum(axis=1) < 1.4
        yield {"points": 10 * points + 5, "labels": is_inside.astype(np.int32)}


def main(model_dir):
    model = tm.NnxModel(Network, loss_fn)
    trainer = tm.Trainer(model, learning_rate=0.02)
    validation = {"validation": [next(batches(seed)) for seed in (1, 2, 3)]}
    result = tm.train(trainer, batches(0), 300, model_dir=model_dir, eval_batches=validation)

    network = model.module(result.train_state)  # In eval() mode, with its running statistics.
    print("The centre and a far point are inside:", network(np.array([[5, 5], [40, 5]])).argmax(1))
    return result


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/circle")
