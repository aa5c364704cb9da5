"""Gives each tag a name that MLflow takes, and that no other tag of the run has."""

import collections
import hashlib
import re
from collections.abc import Collection, Mapping

_LONGEST = 250  # MLflow's limit.
_LONGEST_CHANGED = 230  # Leaves room for a digest, and for the prefix under which it is recorded.


class Names:
    """The names of one run. `taken` holds the tag behind each name that the run already has."""

    def __init__(self, taken: Mapping[str, str]) -> None:
        self._taken = set(taken)
        self._by_tag = {tag: name for name, tag in taken.items()}

    def __getitem__(self, tag: str) -> str:
        return self._by_tag[tag]

    def propose(self, tags: Collection[str]) -> dict[str, str]:
        """The names for those tags that have none yet, by tag. Their order does not matter."""
        wanted = {tag: _accepted(tag) for tag in tags if tag not in self._by_tag}
        rivals = collections.Counter(wanted.values())
        names = {}
        for tag, name in wanted.items():
            is_free = name not in self._taken and (name == tag or rivals[name] == 1)
            names[tag] = name if is_free else f"{name[:_LONGEST_CHANGED]}-{_digest(tag)}"
        return names

    def take(self, names: Mapping[str, str]) -> None:
        self._by_tag.update(names)
        self._taken.update(names.values())


def _accepted(tag: str) -> str:
    """MLflow takes few characters, and reads a name as a path that must stay below its folder."""
    parts = re.sub(r"[^\w\-. /]", "_", tag).split("/")
    name = "/".join("_" if part in ("", ".", "..") else part for part in parts)
    name = re.sub(r"^\.\.", "__", name)
    if name == tag and len(name) <= _LONGEST:
        return name
    if len(name) > _LONGEST_CHANGED:
        return f"{name[:_LONGEST_CHANGED]}-{_digest(tag)}"
    return name


def _digest(tag: str) -> str:
    return hashlib.blake2b(tag.encode(errors="surrogatepass"), digest_size=4).hexdigest()
