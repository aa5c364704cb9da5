"""Epochs of a user's own batches, short batches, and the count of what was seen."""

import collections
import signal

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t5x_metrics as tm
from t5x_metrics._src.base.batches import count_examples, to_host
from t5x_metrics._src.loop.epochs import EpochReader
from tests import logs, toy
from tests.peers import import_peer
from tests.toy import Scale, batch_of, sgd
from tests.training.test_resume import SignalAt

SIZE = 5


def sightings(w, batch, rng):
    return {"id": tm.Sum(jax.nn.one_hot(batch["x"].astype(int), SIZE).sum(axis=0))}


def ids_by_step(folder):
    return [[n for n in range(SIZE) if row[f"id/{n}"]] for row in logs.rows(folder)]


def train(folder, batches, stop_at=None, trainer=None, **options):
    actions = {"TRAIN": [SignalAt(stop_at, signal.SIGINT)]}
    options |= {"model_dir": folder, "stats_period": 1, "writers": [tm.JsonlWriter]}
    return tm.train(trainer or sgd(Scale(sightings)), batches, actions=actions, **options)


class Loader:
    """Of unknown length. Each reading has another order."""

    def __init__(self):
        self._rng, self.readings = np.random.default_rng(0), 0

    def __len__(self):
        raise NotImplementedError

    def __iter__(self):
        self.readings += 1
        order = self._rng.permutation(SIZE)
        return (batch_of(*order[start : start + 2]) for start in range(0, SIZE, 2))


RECORDS = [{"x": np.float32(number)} for number in range(SIZE)]
IN_ORDER = grain.MapDataset.source(RECORDS)


def grain_loader():
    return IN_ORDER.shuffle(0).batch(2)


def torch_loader():
    """Its order comes from PyTorch's global generator, which nothing seeds."""
    torch = import_peer("torch")
    source = [{"x": torch.tensor(number)} for number in range(SIZE)]
    return torch.utils.data.DataLoader(source, batch_size=2, shuffle=True)


@pytest.mark.slow
@pytest.mark.parametrize("make", [Loader, grain_loader, torch_loader])
def test_a_loader_is_read_in_each_epoch_and_resumes_exactly(tmp_path, caplog, make):
    loader = make()
    torch = import_peer("torch") if make is torch_loader else None
    before = torch.get_rng_state() if torch else None
    train(tmp_path / "unbroken", loader, epochs=3)
    ids, rows = ids_by_step(tmp_path / "unbroken"), logs.rows(tmp_path / "unbroken")
    assert [sorted(sum(ids[n : n + 3], [])) for n in (0, 3, 6)] == [[*range(SIZE)]] * 3  # noqa: RUF017
    assert [row["total/examples"] for row in rows] == [2, 4, 5, 7, 9, 10, 12, 14, 15]
    assert [row["total/epochs"] for row in rows[2:]] == pytest.approx(np.arange(3, 10) / 3)

    if torch:
        torch.set_rng_state(before)
    for step in (3, 5):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "run", make(), stop_at=step, epochs=2)
    train(tmp_path / "run", make(), epochs=2)
    for _ in range(2):  # It is extended, and then has nothing left to do.
        assert train(tmp_path / "run", make(), epochs=3).train_state.step == 9
    assert logs.without_timing(logs.rows(tmp_path / "run")) == logs.without_timing(rows)
    assert "another batch" not in caplog.text


@pytest.mark.slow
def test_data_that_comes_in_another_order_after_a_resume_is_pointed_out(tmp_path, caplog):
    loader = Loader()
    for steps in (4, 5):
        train(tmp_path, loader, train_steps=steps)
    assert logs.rows(tmp_path)[-1]["total/epochs"] == pytest.approx(5 / 3)
    assert "another batch for step 4" in caplog.text


@pytest.mark.slow
def test_a_sampler_is_told_the_epoch_and_any_tensor_is_taken(tmp_path):
    torch = import_peer("torch")
    source = [{"x": torch.tensor(number, dtype=torch.bfloat16)} for number in range(SIZE)]
    sampler = torch.utils.data.DistributedSampler(source, num_replicas=1, rank=0)
    train(tmp_path, torch.utils.data.DataLoader(source, sampler=sampler), epochs=2)
    expected = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += [[number] for number in sampler]
    assert ids_by_step(tmp_path) == expected
    batch = to_host(collections.UserDict(x=torch.ones(2, requires_grad=True)))
    assert batch["x"].tolist() == [1, 1]


@pytest.mark.slow
def test_a_schedule_ends_with_the_epochs_of_data_that_must_be_counted(tmp_path):
    loader = Loader()
    train(tmp_path, loader, trainer=sgd(Scale(), 6.0, lr_schedule="linear"), epochs=2)
    assert [row["learning_rate"] for row in logs.rows(tmp_path)] == pytest.approx(range(6, 0, -1))
    assert loader.readings == 3


def test_an_iterator_has_one_epoch_whose_last_step_is_evaluated():
    options = {"epochs": 1, "eval_batches": {"dev": [batch_of(1)]}, "writers": []}
    metrics = tm.train(sgd(Scale(), 1.0), iter([batch_of(1)] * 3), **options).metrics
    assert metrics["train"]["total/epochs"].value == 1
    assert metrics["training_eval/dev"]["loss"].value == -2


class ReadsOnce:
    def __init__(self):
        self._batches = iter([batch_of(1)])

    def __iter__(self):
        return self._batches


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (iter([batch_of(1)]), {"epochs": 2}, "2 epochs need data that can be read again"),
        (ReadsOnce(), {"epochs": 2}, "none when it was read again"),
        (iter([batch_of(1)]), {"epochs": 1, "lr_schedule": "cosine"}, "cannot be counted"),
        (grain.MapDataset.source([batch_of(1)]).repeat(), {"epochs": 1}, "never ends"),
        (IN_ORDER.shuffle(0).to_iter_dataset().batch(2), {"epochs": 2}, "shuffled once"),
        (IN_ORDER.shuffle(0)[:4].batch(2), {"epochs": 2}, "Slice it before"),
        (grain.load(RECORDS, num_epochs=1, shuffle=True, seed=0), {"epochs": 2}, "`num_epochs`"),
        ([], {"epochs": 1}, "ended after 0 batches"),
        ([batch_of(1)], {"epochs": 1, "train_steps": 1}, "either `train_steps` or `epochs`"),
        ([batch_of(1)], {}, "either `train_steps` or `epochs`"),
        ([batch_of(1)], {"epochs": 0.5}, "`epochs` must be a whole number"),
    ],
)
def test_mistakes(batches, options, message):
    trainer = sgd(Scale(), lr_schedule=options.pop("lr_schedule", None))
    with pytest.raises((TypeError, ValueError), match=message):
        tm.train(trainer, batches, writers=[], **options)


def order_of(passes, count):
    passes.start()
    return [float(passes.read()["x"]) for _ in range(count)]


@pytest.mark.parametrize("epochs", [3, None])
def test_a_shuffled_grain_data_set_has_the_order_that_grain_gives_each_epoch(epochs):
    shuffled = grain.MapDataset.range(20).map(lambda x: {"x": x}).shuffle(0)
    order = order_of(EpochReader(shuffled, epochs), 60)
    assert order == [record["x"] for record in shuffled.repeat(3)]
    assert len({tuple(epoch) for epoch in np.reshape(order, (3, 20))}) == 3


@pytest.mark.parametrize("data", [IN_ORDER.to_iter_dataset(), grain.load(RECORDS, num_epochs=1)])
def test_grain_data_that_is_not_shuffled_keeps_its_order(data):
    assert order_of(EpochReader(data, 2), 2 * SIZE) == 2 * [*range(SIZE)]


class Line:
    """Its loss is a mean over rows, and has a penalty."""

    def get_initial_variables(self, rng, input_shapes, input_types):
        return {"params": {"w": jnp.array([1.0, -2.0])}}

    def losses(self, params, batch):
        return (batch["x"] @ params["w"] - batch["offset"]) ** 2

    def loss_fn(self, params, batch, rng):
        losses = self.losses(params, batch)
        metrics = {"least": tm.Min.from_model_output(losses)}
        metrics["mean"] = tm.Average.from_model_output(losses)
        return self.reduce(losses, batch), metrics

    def reduce(self, losses, batch):
        return losses.mean()


class MaskedLine(Line):
    def reduce(self, losses, batch):
        return (losses * batch["mask"]).sum()

    def loss_normalizer(self, batch):
        return batch["mask"].sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "devices", "microbatches", "last"),
    [(Line(), 4, 1, 7), (Line(), 2, 4, 7), (MaskedLine(), 2, 4, 6), (MaskedLine(), 2, 4, 1)],
)
def test_a_short_batch_has_the_gradient_and_metrics_of_its_rows(model, devices, microbatches, last):
    x = np.random.default_rng(0).normal(size=(8 + last, 2))
    mask = (np.arange(8 + last) % 3 != 1).astype(float)
    parts = slice(8), slice(8, None)
    batches = [{"x": x[rows], "mask": mask[rows], "offset": 0.5} for rows in parts]
    trainer = sgd(model, 0.1, partitioner=toy.mesh(devices), num_microbatches=microbatches)
    result = tm.train(trainer, batches, epochs=1, stats_period=1, writers=[])

    w = np.array([1.0, -2.0])
    for rows in parts:
        errors = x[rows] @ w - 0.5
        weights = mask[rows] if isinstance(model, MaskedLine) else np.ones(len(errors))
        w = w - 0.1 * np.average(2 * errors[:, None] * x[rows], axis=0, weights=weights)
    np.testing.assert_allclose(result.train_state.params["w"], w, rtol=1e-5)
    losses = errors**2
    expected = {"loss": np.average(losses, weights=weights), "mean": losses.mean()}
    expected |= {"least": losses.min(), "timing/seqs": last, "total/examples": 8 + last}
    logged = toy.plain(result.metrics["train"])
    assert {tag: logged[tag] for tag in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"), [("decoder_segment_ids", 4), ("segment_ids", 5), ("tokens", 3)]
)
def test_packed_examples_are_counted(name, expected):
    batch = {name: np.array([[1, 1, 2, 3], [0, 0, 0, 0], [1, 1, -1, -1]]), "a_segment_ids": {}}
    assert count_examples(batch) == jax.jit(count_examples)(batch) == expected
