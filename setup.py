"""Ships the top-level `configs/` inside the package. All else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["t5x_metrics*"]), "t5x_metrics.configs"],
    package_dir={"t5x_metrics.configs": "configs"},
    package_data={
        "t5x_metrics": ["py.typed"],
        "t5x_metrics._src.reports": ["*.html"],
        "t5x_metrics.configs": ["*.gin"],
    },
)
