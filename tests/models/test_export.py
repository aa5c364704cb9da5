import pathlib

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from t5x_metrics import models


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@pytest.mark.online
def test_a_published_model_comes_out_as_it_went_in(name, tmp_path):
    def published(file):
        return pathlib.Path(huggingface_hub.hf_hub_download(name, file))

    models.export(name, tmp_path / "new/model")
    folder = tmp_path / "new/model"
    ours = safetensors.numpy.load_file(folder / "model.safetensors")
    theirs = safetensors.numpy.load_file(published("model.safetensors"))
    assert all("EncDecAttention.relative" in unused for unused in set(theirs) - set(ours))
    assert all(np.array_equal(tensor, theirs[key]) for key, tensor in ours.items())
    assert models.load_config(folder) == models.load_config(name)
    assert (folder / "spiece.model").read_bytes() == published("spiece.model").read_bytes()
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.online
def test_nothing_is_overwritten_or_half_written(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="no empty folder"):
        models.export("google-t5/t5-small", tmp_path)
    with pytest.raises(ValueError, match="no SentencePiece model"):
        models.export("google-t5/t5-small", tmp_path / "out", tmp_path / "missing.model")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
