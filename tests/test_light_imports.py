"""A program pays only for the parts that it uses."""

import importlib.metadata
import json
import pathlib
import sys
import sysconfig
import venv

import pytest
from packaging.requirements import Requirement

from tests import processes
from tests.interface import MODULES, PACKAGE

ONLY_METRICS = """
import importlib.util
import jax
import jax.numpy as jnp
import t5x_metrics as tm

for absent in ("gin", "huggingface_hub", "pyarrow", "pytest", "seqio", "tensorflow"):
    assert importlib.util.find_spec(absent) is None, absent
for name in tm.metrics.__all__:
    assert getattr(tm, name) is getattr(tm.metrics, name)

def metrics_of(logits, labels):
    return {
        "accuracy": tm.Accuracy.from_model_output(logits=logits, labels=labels),
        "label": tm.Average.from_model_output(labels),
        "rows": tm.Sum(labels.size),
    }

batch = jnp.eye(4), jnp.array([0, 1, 2, 0])
acc = tm.Accumulator.create(metrics_of(*batch))
step = jax.jit(lambda acc, batch: acc.add(metrics_of(*batch)))
for _ in range(3):
    acc = step(acc, batch)
assert acc.compute() == {"accuracy": 0.75, "label": 0.75, "rows": 12}
assert acc.compute_values()["rows"].value == 12
"""


def needed_by(*names):
    """The installed distributions that `pip install` would bring for these."""
    seen, waiting = set(), [(name, "") for name in names]
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) in seen:
            continue
        seen.add((name, extra))
        for need in map(Requirement, importlib.metadata.requires(name) or []):
            if need.marker is None or need.marker.evaluate({"extra": extra}):
                waiting += [(need.name, its_extra) for its_extra in ("", *need.extras)]
    return [importlib.metadata.distribution(name) for name, _ in seen]


def link_into(site_packages, distribution):
    """Links whole packages, but in a folder that distributions share only this one's files."""
    files = {file for file in distribution.files if ".." not in file.parts}
    packages = {file.parent for file in files if file.name == "__init__.py"}
    outermost = set()
    for file in files:
        containing = [parent for parent in file.parents if parent in packages]
        outermost.add(containing[-1] if containing else file)
    for path in outermost:
        link = site_packages / path
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(distribution.locate_file(path))


@pytest.mark.slow
def test_the_metrics_work_with_only_jax_flax_and_clu(tmp_path):
    venv.create(tmp_path, symlinks=True)
    site_packages = pathlib.Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    for distribution in needed_by("jax", "flax", "clu"):
        link_into(site_packages, distribution)
    (site_packages / "t5x_metrics").symlink_to(PACKAGE)
    processes.run([tmp_path / "bin/python", "-I", "-c", ONLY_METRICS])


def modules_added(statement, after="pass"):
    """The modules, other than Python's own, that `statement` loads in a new process."""
    script = (
        f"import json, sys; {after}; before = set(sys.modules); {statement}; "
        # One with no spec is only a name that old pickles have, and has run no code.
        "print(json.dumps([n for n, m in sys.modules.items() if n not in before and m.__spec__]))"
    )
    added = json.loads(processes.run([sys.executable, "-c", script]).splitlines()[-1])
    return {name for name in added if name.partition(".")[0] not in sys.stdlib_module_names}


def folders_of(modules):
    return {name.split(".")[2] for name in modules if name.startswith("t5x_metrics._src.")}


def test_importing_the_public_modules_loads_no_library():
    public = ", ".join(f"t5x_metrics.{name}" for name in [*MODULES, "t5x_plugin"])
    added = modules_added(f"import {public}", after="import etils.epy")
    assert {name.partition(".")[0] for name in added} == {"t5x_metrics"}
    assert folders_of(added) <= {"base"}


@pytest.mark.slow
def test_a_metric_loads_no_other_library_than_clu_does():
    statement = "from t5x_metrics import Accumulator, Average"
    added = modules_added(statement, after="import clu.metrics, etils.epy")
    assert {name.partition(".")[0] for name in added} <= {"t5x_metrics", "jax", "flax", "clu"}
    assert folders_of(added) == {"base", "metrics"}
