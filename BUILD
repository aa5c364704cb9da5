# Third-party packages come from the `python3` on PATH, so activate an environment that has those
# of pyproject.toml. A t5x_metrics installed there, unless editable, hides the one built here.
# tests/test_build_files.py compares these targets with the tree.

load("@rules_python//python:py_binary.bzl", "py_binary")
load("@rules_python//python:py_library.bzl", "py_library")
load("@rules_python//python:py_runtime.bzl", "py_runtime")
load("@rules_python//python:py_runtime_pair.bzl", "py_runtime_pair")
load("@rules_python//python:py_test.bzl", "py_test")

filegroup(
    name = "configs",
    srcs = glob(["configs/*.gin"]) + ["configs/__init__.py"],
    visibility = ["//visibility:public"],
)

py_library(
    name = "library",
    srcs = glob(["t5x_metrics/**/*.py"]),
    data = [
        "t5x_metrics/py.typed",
        "t5x_metrics/_src/reports/report.html",
        ":configs",
    ],
    imports = ["."],
    visibility = ["//visibility:public"],
)

# `main` could put t5x_metrics/ on sys.path, where `models` or `tasks` would hide a user's module.
py_binary(
    name = "t5x-metrics",
    legacy_create_init = False,
    main_module = "t5x_metrics",
    visibility = ["//visibility:public"],
    deps = [":library"],
)

py_binary(
    name = "bench",
    srcs = glob(["benchmarks/**/*.py"]),
    env = {"PYTHONPATH": "."},  # Each benchmark is a process of its own.
    legacy_create_init = False,
    main_module = "benchmarks",
    deps = [":library"],
)

py_test(
    name = "all_tests",
    size = "enormous",
    srcs = glob(["tests/**/*.py"]) + ["conftest.py"],
    data = glob(
        [
            "benchmarks/**",
            "docs/**",
            "examples/**",
            "tests/**",
        ],
        exclude = [
            "**/__pycache__/**",
            "tests/**/*.py",
        ],
    ) + [
        "BUILD",
        "CHANGELOG.md",
        "LICENSE",
        "README.md",
        "pyproject.toml",
        "setup.py",
    ],
    env_inherit = [
        "HF_HOME",
        "HOME",
        "PATH",
        "T5X_METRICS_REFERENCE_DIR",
        "T5X_METRICS_REQUIRE_PEERS",
    ],
    legacy_create_init = False,
    main = "tests/__main__.py",
    tags = [
        "external",  # Bazel does not see the Python environment change, so it must not cache.
        "no-sandbox",  # The tests download models into the user's Hugging Face cache.
    ],
    deps = [":library"],
)

# From Bazel 8 on, rules_python starts its own toolchains, runtime_env_toolchains included, in an
# empty virtual environment. Behind this script, Python stays in the one it was installed in.
genrule(
    name = "interpreter",
    outs = ["python3.sh"],
    cmd = """printf '#!/bin/sh\\nexec python3 "$$@"\\n' > $@""",
    executable = True,
)

py_runtime(
    name = "runtime",
    interpreter = ":interpreter",
)

py_runtime_pair(
    name = "runtimes",
    py3_runtime = ":runtime",
)

toolchain(
    name = "python_on_path",
    toolchain = ":runtimes",
    toolchain_type = "@rules_python//python:toolchain_type",
)
