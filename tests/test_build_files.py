"""Compares BUILD with the tree, without Bazel: the file is also valid Python."""

import functools
import re

import pytest

from tests.processes import ROOT

FOLDERS = {"docs", "examples", *(path.parent.name for path in ROOT.glob("*/__init__.py"))}
FILES = {
    path.relative_to(ROOT).as_posix()
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts and path.name != ".DS_Store"
}


def matching(pattern):
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*"}
    parts = re.split(r"(\*\*/|\*\*|\*)", pattern)
    expression = "".join(wildcards.get(part, re.escape(part)) for part in parts)
    return {file for file in FILES if re.fullmatch(expression, file)}


def glob(include, exclude=()):
    for pattern in include:
        assert matching(pattern), f"Bazel refuses {pattern}, which matches nothing"
    return sorted(set().union(*map(matching, include)).difference(*map(matching, exclude)))


@pytest.fixture(scope="module")
def targets():
    """The labels that each target lists."""
    found = {}

    def rule(name, srcs=(), data=(), deps=(), main=None, **_):
        assert main is None or main in srcs, name
        found[name] = [*srcs, *data, *deps]

    scope = {"glob": glob, "filegroup": rule, "genrule": rule, "toolchain": rule}
    scope["load"] = lambda _, *names: scope.update(dict.fromkeys(names, rule))
    exec(compile((ROOT / "BUILD").read_text(), "BUILD", "exec"), scope)
    return found


def files_of(targets, label):
    if not label.startswith(":"):
        return {label}
    return set().union(*map(functools.partial(files_of, targets), targets[label[1:]]))


def test_every_listed_file_exists(targets):
    listed = set().union(*(files_of(targets, f":{name}") for name in targets))
    assert not {file for file in listed if not (ROOT / file).is_file()}


@pytest.mark.parametrize(
    ("target", "folders"),
    [
        (":configs", {"configs"}),
        (":library", {"configs", "t5x_metrics"}),
        (":t5x-metrics", {"configs", "t5x_metrics"}),
        (":bench", {"benchmarks", "configs", "t5x_metrics"}),
        (":all_tests", FOLDERS),
    ],
)
def test_a_target_holds_every_file_of_its_folders(targets, target, folders):
    needed = {file for file in FILES if file.partition("/")[0] in folders}
    assert not needed - files_of(targets, target)
