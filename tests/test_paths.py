"""Paths do the same on a disk and in a bucket. As a program, it works in the folder it is given."""

import pickle
import sys

import pytest
from etils import epath

from t5x_metrics._src.base.paths import to_path

LEFT = {"run1/a/b.txt": b"other", "moved/a/b.txt": "é".encode(), "moved/d": b"cc"}


def work_in(root):
    run = root / "run[1]"  # As a glob, it would be `run1`.
    for name, text in {"run1/a/b.txt": "other", "run[1]/a/b.txt": "é", "run[1]/c": "cc"}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    file = run / "a/b.txt"
    assert (file.read_text(), file.stat().length, file.is_file()) == ("é", 2, True)
    assert run.is_dir() and run.stat().is_directory
    assert str(file.relative_to(str(run))) == "a/b.txt"
    assert sorted(run.iterdir()) == [run / "a", run / "c"]
    assert list(run.glob("*/*.txt")) == [file]
    assert list(run.walk()) == [(run, ["a"], ["c"]), (run / "a", [], ["b.txt"])]

    (run / "c").copy(run / "copy").replace(run / "d")
    with pytest.raises(FileExistsError):
        file.copy(run / "d")
    (run / "c").unlink()
    with pytest.raises(FileExistsError):
        run.rename(root / "run1")
    assert run.rename(root / "moved") == root / "moved"
    for remove in (run.rmtree, file.unlink):
        remove(missing_ok=True)
        with pytest.raises(FileNotFoundError):
            remove()


def test_on_a_disk(tmp_path):
    work_in(to_path(tmp_path))
    files = filter(lambda path: path.is_file(), tmp_path.rglob("*"))
    assert {str(file.relative_to(tmp_path)): file.read_bytes() for file in files} == LEFT


@pytest.mark.slow
def test_in_a_bucket():
    from tests import bucket as emulator
    from tests import processes

    with emulator.emulated() as bucket:
        processes.run([sys.executable, "-m", __name__, emulator.URL], env=bucket.settings)
    names = bucket.objects[emulator.NAME]
    assert {name: bucket.get_file(emulator.NAME, name) for name in names} == LEFT


@pytest.mark.parametrize("text", ["a/b", "/hf/b", "gs://bucket/b"])
def test_epath_and_pickle_keep_a_path(text):
    path = to_path(text)
    for kept in (epath.Path(path), pickle.loads(pickle.dumps(path))):
        assert (type(kept), str(kept), kept.as_posix()) == (type(path), text, text)


if __name__ == "__main__":
    work_in(to_path(sys.argv[1]))
