"""The check of compatibility must itself tell a safe change from a breaking one."""

import dataclasses

import pytest

from tests.compatibility import interface
from tests.compatibility.changes import breaking_changes

RELEASED = {"f": "(a, b=1, *, c=2)"}


@pytest.mark.parametrize(
    "now",
    [
        "(a, b=1, *, c=2)",
        "(a, b=1, *, d=3, c=2)",
        "(a, b=1, d=3, *, c=2)",
        "(a, b=1, c=2)",
        "(a=0, b=1, *, c=2, **more)",
    ],
)
def test_a_signature_may_be_extended(now):
    assert not breaking_changes(RELEASED, {"f": now, "g": "(x)"})


@pytest.mark.parametrize(
    ("then", "now", "problem"),
    [
        (RELEASED["f"], "(a, b=1)", "`c` is gone"),
        (RELEASED["f"], "(a, b=1, **more)", "`c` is gone"),
        (RELEASED["f"], "(a, renamed=1, *, c=2)", "`b` is gone"),
        (RELEASED["f"], "(a, /, b=1, *, c=2)", "`a` is gone"),
        (RELEASED["f"], "(a, d=0, b=1, *, c=2)", "`b` has moved"),
        (RELEASED["f"], "(a, *, b=1, c=2)", "`b` has moved"),
        (RELEASED["f"], "(a, b=1, *, c=2, d)", "`d` is new and required"),
        (RELEASED["f"], "(a, b=1.0, *, c=2)", "`b` no longer defaults to 1"),
        (RELEASED["f"], "(a, b=1, *, c)", "`c` no longer defaults to 2"),
        (RELEASED["f"], "", "was `(a, b=1, *, c=2)`"),
        ("(a=...)", "(a)", "`a` is now required"),
        ("(a, b)", "(b, a)", "`a` has moved"),
        ("(a, b, /)", "(a, /)", "`b` is gone"),
        ("(a, **more)", "(a)", "**kwargs is gone"),
        ("(a, *more)", "(a, b=0, *more)", "*args has moved"),
        ("= 32", "= 16", "was `= 32`"),
        ("", "(self)", "was an attribute"),
    ],
)
def test_a_breaking_change_is_named(then, now, problem):
    assert problem in breaking_changes({"f": then}, {"f": now})["f"]


def test_a_class_keeps_its_fields_attributes_and_inherited_methods():
    class Base:
        __module__ = "t5x_metrics"

        def merge(self, other):
            pass

    @dataclasses.dataclass
    class Then(Base):
        total: int
        count: int

    @dataclasses.dataclass
    class Now:
        __module__ = "t5x_metrics"
        count: int

    Then.__module__ = "t5x_metrics"
    then, now = (interface.describe_value("C", cls) for cls in (Then, Now))
    assert set(breaking_changes(then, now)) == {"C", "C.merge", "C.total"}


def test_a_gin_file_is_judged_with_its_includes(tmp_path):
    def describe(text, included=""):
        (tmp_path / "base.gin").write_text(included)
        (tmp_path / "a.gin").write_text(f"include 't5x_metrics/configs/base.gin'\n{text}")
        return interface.describe_gin_file(tmp_path / "a.gin")

    released = describe("SIZE = 8\nf.size = %SIZE")
    assert not breaking_changes(released, describe("f.size = %SIZE", included="SIZE = 8"))
    overridden = describe("SIZE = 4\nf.size = %SIZE", included="SIZE = 8")
    assert set(breaking_changes(released, overridden)) == {"a.gin: SIZE"}
    unused = describe("SIZE = 8")
    assert set(breaking_changes(released, unused)) == {"a.gin uses %SIZE", "a.gin registers f"}
