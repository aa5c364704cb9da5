"""Starts the process of the `t5x-metrics` command, with huge pages where they must be asked for.

On a CPU, XLA maps a step's temporary memory anew each time. Faulting that in by pages of 4 kB can
take a quarter of the step. glibc asks for huge ones only if the process starts with this setting.
"""

import os
import pathlib
import sys

from t5x_metrics._src.cli.main import main

_HUGE_PAGES = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")


def launch() -> int:
    if _runs_a_model() and "GLIBC_TUNABLES" not in os.environ and _must_ask_for_huge_pages():
        environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    return main()


def _runs_a_model() -> bool:
    """Not under a debugger or a profiler, which would start again too."""
    is_plain = sys.orig_argv[1:] in (sys.argv, ["-m", "t5x_metrics", *sys.argv[1:]])
    return is_plain and sys.argv[1:2] in (["train"], ["eval"], ["infer"])


def _must_ask_for_huge_pages() -> bool:
    return os.access(_HUGE_PAGES, os.R_OK) and "[madvise]" in _HUGE_PAGES.read_text()
