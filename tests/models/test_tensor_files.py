"""Weights go from their files to the devices a part at a time."""

import json
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import NamedSharding, PartitionSpec

from t5x_metrics._src.base.lazy_arrays import stack
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.models.digest import weights_digest
from t5x_metrics._src.models.tensor_files import open_tensors
from t5x_metrics._src.sharding.placement import put
from t5x_metrics.training import Partitioner
from tests import bucket as emulator
from tests import processes


def saved(path, count=4, shape=(6, 8), dtype=np.float32):
    values = np.random.default_rng(0).normal(size=(count, *shape)).astype(dtype)
    safetensors.numpy.save_file({str(index): x for index, x in enumerate(values)}, path)
    return values, open_tensors(to_path(path))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("axes", [(), ("data", "model"), (None, "data", "model")], ids=str)
def test_transposed_and_stacked_tensors_arrive_as_they_were_saved(tmp_path, dtype, axes):
    values, tensors = saved(tmp_path / "file", dtype=dtype)
    lazy = stack([tensors[name].T for name in "0123"])
    placed = put(lazy, NamedSharding(Partitioner(2).mesh, PartitionSpec(*axes)))
    assert placed.dtype == dtype
    assert np.array_equal(placed, values.swapaxes(1, 2))
    box = slice(1, 3), slice(2, 7), slice(3, 4)
    assert np.array_equal(lazy.astype(np.float64).read(box), values.swapaxes(1, 2)[box])


def test_a_digest_holds_one_tensor_at_a_time_and_sees_one_bit(tmp_path):
    def digest():
        tensors = open_tensors(to_path(tmp_path / "file"))
        params = {"kernel": stack([tensor.T for tensor in tensors.values()])}
        return weights_digest(params, on_all_processes=False)

    values, _ = saved(tmp_path / "file", count=32, shape=(128, 128))
    tracemalloc.start()
    before = digest()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 8
    assert digest() == before
    content = bytearray((tmp_path / "file").read_bytes())
    content[-5000] ^= 1
    (tmp_path / "file").write_bytes(content)
    assert digest() != before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-1], "damaged or incomplete"),
        (lambda content: b"", "damaged or incomplete"),
        (lambda content: content.replace(b"[6,8]", b"[6,7]"), "damaged or incomplete"),
        (lambda content: content.replace(b'"F32"', b'"I8" '), "Quantised"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_when_it_is_opened(tmp_path, change, message):
    saved(tmp_path / "file")
    (tmp_path / "file").write_bytes(change((tmp_path / "file").read_bytes()))
    with pytest.raises(ValueError, match=message):
        open_tensors(to_path(tmp_path / "file"))


@pytest.mark.slow
def test_a_part_of_a_tensor_is_read_from_a_bucket(tmp_path):
    values, _ = saved(tmp_path / "file")
    script = (
        "from t5x_metrics._src.base.paths import to_path\n"
        "from t5x_metrics._src.models.tensor_files import open_tensors\n"
        f"tensor = open_tensors(to_path('{emulator.URL}/file'))['2']\n"
        "print(tensor.T.read((slice(1, 4), slice(2, 5))).tolist())\n"
    )
    with emulator.emulated() as bucket:
        bucket.put("file", (tmp_path / "file").read_bytes())
        printed = processes.run([sys.executable, "-c", script], env=bucket.settings)
    assert json.loads(printed.splitlines()[-1]) == values[2].T[1:4, 2:5].tolist()
