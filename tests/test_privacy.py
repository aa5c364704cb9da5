"""No code touches another module's or another class's underscored names.

ruff's SLF001 cannot tell a class's own names, as in `other._total`, from a stranger's.
"""

import ast

import pytest

from tests.processes import ROOT

PACKAGE = ROOT / "t5x_metrics"
# The private parts of libraries that we use, by the one file under _src that may use each.
LIBRARIES_PRIVATE_PARTS = {
    "base/watchdog.py": {"_src"},
    "interop/gin/internals.py": {"_CONFIG", "_FILE_READERS", "_REGISTRY"},
    "interop/seqio/batches.py": {"_sample_fn"},
    "interop/t5x/internals.py": {
        *["_loss_normalizing_factor", "_name", "_writer"],
        *["_compiled_eval_steps", "_get_step_rng", "_learning_rate_fn", "_model", "_partitioner"],
        *["_num_microbatches", "_train_state_axes", "_train_state_mutex"],
        "_weight_metrics_computer",
    },
    "loop/hooks.py": {"_metric", "_metric_history", "_task"},  # Of T5X's actions.
    "metrics/clu_internals.py": {"_reduce_merge"},
    "models/sown.py": {"_getframe"},
    "scoring/translation.py": {"_compute_score_from_stats", "_extract_corpus_statistics"},
}
# Public, in spite of the underscore: namedtuple's members, and os._exit.
PUBLIC = {"_asdict", "_fields", "_replace", "_exit"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


def is_own_instance(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def members_of(class_node):
    names = set()
    for statement in class_node.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.AnnAssign):
            names.add(ast.unparse(statement.target))
        elif isinstance(statement, ast.Assign):
            names.update(map(ast.unparse, statement.targets))
    for node in ast.walk(class_node):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and is_own_instance(node.value):
            names.add(node.attr)
    return names


def names_used_by(node):
    if isinstance(node, ast.Attribute) and not is_own_instance(node.value):
        return [node.attr]
    if isinstance(node, ast.Import | ast.ImportFrom):
        module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        paths = [(module + alias.name).removeprefix("t5x_metrics._src") for alias in node.names]
        return [part for path in paths for part in path.split(".")]
    is_lookup = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr")
    if is_lookup and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
        return [] if is_own_instance(node.args[0]) else [str(node.args[1].value)]
    return []


def strangers_names(source):
    """A class may use its own underscored names, and a function those of its file's classes."""
    module = ast.parse(source)
    classes = [node for node in ast.walk(module) if isinstance(node, ast.ClassDef)]
    in_file = set().union(*map(members_of, classes))
    found = set()
    for statement in module.body:
        own = members_of(statement) if isinstance(statement, ast.ClassDef) else in_file
        for node in ast.walk(statement):
            found |= set(filter(is_private, names_used_by(node))) - own
    return found


@pytest.mark.slow
def test_only_the_listed_private_parts_are_used():
    used = {}
    for path in PACKAGE.rglob("*.py"):
        if names := strangers_names(path.read_text()):
            used[path.relative_to(PACKAGE).as_posix().removeprefix("_src/")] = names
    assert used == LIBRARIES_PRIVATE_PARTS


def test_no_file_or_folder_in_src_has_an_underscore():
    files = [path.relative_to(PACKAGE / "_src") for path in PACKAGE.glob("_src/**/*.py")]
    assert files
    assert not [path for path in files if any(map(is_private, path.with_suffix("").parts))]


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("trainer._window.close()", {"_window"}),
        ("getattr(task, '_texts', None)", {"_texts"}),
        ("from t5x_metrics._src.loop.run import _step, Run", {"_step"}),
        ("import jax._src.core", {"_src"}),
        ("class A:\n _x = 1\nclass B:\n def f(self, a): return a._x", {"_x"}),
        ("class A:\n _x: int\n def f(self, other): return self._y + other._x", set()),
    ],
)
def test_the_check_itself(source, names):
    assert strangers_names(source) == names
