"""Checks that stored arrays are the ones that a model needs."""

from collections.abc import Mapping

_MOST_SHOWN = 3


def check_same_arrays(
    found: Mapping[str, object], needed: Mapping[str, object], where: str
) -> None:
    """Raises, with the first few differences, unless two descriptions by name agree."""

    def parameters_first(name: str) -> tuple[bool, str]:
        return not name.startswith("params"), name

    differences = [
        f"  {name}: {found.get(name, 'absent')} there, {needed.get(name, 'absent')} here"
        for name in sorted({*found, *needed}, key=parameters_first)
        if found.get(name) != needed.get(name)
    ]
    if not differences:
        return
    lines = [where, *differences[:_MOST_SHOWN]]
    if len(differences) > _MOST_SHOWN:
        lines.append(f"  and {len(differences) - _MOST_SHOWN} more")
    raise ValueError("\n".join(lines))
