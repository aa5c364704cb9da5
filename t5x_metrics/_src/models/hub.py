"""A model's files from the Hugging Face Hub, all of one revision."""

import functools
import pathlib

# Enough to know a model and its vocabulary. Weights are fetched when they are read.
_SMALL_FILES = ["config.json", "spiece.model", "tokenizer.json", "tokenizer_config.json"]


@functools.cache  # A command opens its checkpoint several times, and must get one revision.
def snapshot(name: str) -> pathlib.Path:
    """Returns the local folder of the model's latest revision, or offline its cached one."""
    import huggingface_hub.utils

    patterns = [*_SMALL_FILES, "model.safetensors.index.json"]
    try:
        with huggingface_hub.utils.disable_progress_bars():
            return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The checkpoint {name!r} is no folder here, and no model that Hugging Face "
            f"serves ({type(error).__name__}). Check the path or name, and the connection."
        ) from error


def download(name: str, file: str) -> None:
    """Adds a file to the snapshot's folder, if the model has it."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        huggingface_hub.hf_hub_download(name, file, revision=snapshot(name).name)
    except errors.RemoteEntryNotFoundError:
        return
    except OSError as error:
        raise ValueError(
            f"{file} of {name!r} is not in the cache, and Hugging Face does not serve it "
            f"({type(error).__name__}). Check the connection."
        ) from error
