load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

# Third-party packages come from the Python environment that Bazel runs in; see pyproject.toml.
package(default_visibility = ["//visibility:public"])

filegroup(
    name = "configs",
    srcs = glob(["configs/*.gin"]),
)

py_library(
    name = "library",
    srcs = glob(["t5x_metrics/**/*.py"]),
    data = [
        "t5x_metrics/py.typed",
        ":configs",
    ],
    imports = ["."],
)

py_binary(
    name = "t5x-metrics",
    srcs = ["t5x_metrics/__main__.py"],
    main = "t5x_metrics/__main__.py",
    deps = [":library"],
)

py_test(
    name = "all_tests",
    size = "enormous",
    srcs = glob(["tests/**/*.py"]) + ["conftest.py"],
    data = glob([
        "docs/*.md",
        "examples/*.*",
    ]) + [
        "README.md",
        "pyproject.toml",
    ],
    main = "tests/__main__.py",
    deps = [":library"],
)
