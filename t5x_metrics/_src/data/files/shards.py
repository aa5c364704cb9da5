"""Finds the files that a path stands for: itself, a glob's matches, or a folder's shards."""

import fnmatch
import json
import re
from collections.abc import Collection, Iterable

from etils import epath

WILDCARD = re.compile(r"[*?]|\[[^]]+\]")
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val)(?:id|idation|ing)?(?![a-z])")
_ARCHIVES = (".zst", ".bz2", ".xz", ".zip")
_NOT_SHARDS = re.compile(r"[._]|~\$|(readme|license|dataset_infos?)\.", re.IGNORECASE)


def suffix_of(path: epath.Path) -> str:
    return without_gz(path).suffix.lower()


def without_gz(path: epath.Path) -> epath.Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def find_shards(path: epath.Path, suffixes: Collection[str]) -> list[epath.Path]:
    """A file that has the very name wins. Shards come in the order of their numbers."""
    if path.is_dir():
        return _in_folder(path, suffixes)
    if path.exists() or not WILDCARD.search(str(path)):
        return [path]
    found = _matching(path)
    if not found:
        raise FileNotFoundError(f"There is no file that matches {path}. Check the path.")
    return [shard for match in _in_order(found) for shard in find_shards(match, suffixes)]


def _matching(path: epath.Path) -> list[epath.Path]:
    if path.exists():
        return [path]
    if not WILDCARD.search(str(path)):
        return []
    return [
        each
        for folder in _matching(path.parent)
        if folder.is_dir()
        for each in folder.iterdir()
        if fnmatch.fnmatchcase(each.name, path.name) and not each.name.startswith(".")
    ]


def _in_folder(folder: epath.Path, suffixes: Collection[str]) -> list[epath.Path]:
    if (splits_file := folder / "dataset_dict.json").exists():
        splits = json.loads(splits_file.read_text())["splits"]
        raise ValueError(
            f"{folder} holds the splits {splits}. Name one of them, such as {folder / splits[-1]}."
        )
    if (state := folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        # The folder may also hold what `Dataset.map` has cached.
        return [folder / file["filename"] for file in json.loads(state.read_text())["_data_files"]]
    entries = _in_order(each for each in folder.iterdir() if not _NOT_SHARDS.match(each.name))
    shards = [each for each in entries if suffix_of(each) in suffixes and not each.is_dir()]
    if not shards:
        raise FileNotFoundError(
            f"There is no file of a known format in the folder {folder}, which holds "
            f"{[each.name for each in entries[:8]]}. Name a file, or a glob such as "
            f"{folder / '*' / '*.parquet'}."
        )
    names = {each.name for each in entries}
    for each in entries:
        unpacked = each.with_suffix("")
        if each.suffix.lower() == ".gz" and unpacked.name in names and suffix_of(each) in suffixes:
            raise ValueError(f"{folder} holds {unpacked.name} and {each.name}. Remove one.")
        is_packed = each.suffix.lower() in _ARCHIVES and suffix_of(unpacked) in suffixes
        if is_packed and unpacked.name not in names:
            raise ValueError(f"{each} would be left out, since only .gz is read. Unpack it.")
    splits = {split for each in shards for split in _SPLIT.findall(each.name.lower())[-1:]}
    if len(splits) > 1:
        raise ValueError(
            f"{folder} holds files of the splits {sorted(splits)}. Name one file, or one split's "
            f"with a glob such as {folder / f'*{min(splits)}*'}."
        )
    return shards


def _in_order(paths: Iterable[epath.Path]) -> list[epath.Path]:
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))
