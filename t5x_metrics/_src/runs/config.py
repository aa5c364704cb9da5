"""The config that a run's folder holds."""

import re

CONFIG = "config.gin"


def bindings_of(config: str) -> dict[str, str]:
    """Each binding's text, in a config as gin prints it."""
    one_per_line = re.sub(r" ?\\?\n +", " ", config)
    return dict(re.findall(r"^([\w./]+) = (.*)$", one_per_line, re.MULTILINE))
