"""The memory of one LoRA step of SmolLM2-135M on a row of 2,048 tokens, and its checkpoint."""

import pathlib
import resource
import sys
import tempfile

import numpy as np

import t5x_metrics as tm
from benchmarks.timing import DTYPE
from t5x_metrics import models

NAME = "HuggingFaceTB/SmolLM2-135M"
TOKENS = 2048


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main():
    config = models.load_config(NAME)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(1, TOKENS + 1), dtype="i")
    batch = {
        "decoder_input_tokens": tokens[:, :-1],
        "decoder_target_tokens": tokens[:, 1:],
        "decoder_loss_weights": np.ones((1, TOKENS), np.int32),
    }
    model = models.DecoderModel(config, dtype=DTYPE, lora_rank=8, remat=True)
    trainer = tm.Trainer(model, learning_rate=2e-4)
    with tempfile.TemporaryDirectory() as run:
        result = tm.train(trainer, [batch], 1, model_dir=run, initial_variables=NAME, writers=[])
        stored = sum(file.stat().st_size for file in pathlib.Path(run).glob("checkpoints/**/*"))
    assert not result.diverged
    print(f"loss: {result.metrics['train']['loss'].value:.3f}")
    (program,) = trainer.compiled.programs.values()
    memory = program.memory_analysis()
    print(f"the step's state: {memory.argument_size_in_bytes / 1e9:.2f} GB")
    print(f"its temporary arrays: {memory.temp_size_in_bytes / 1e9:.2f} GB")
    print(f"peak memory of the process: {peak_gigabytes():.2f} GB")
    print(f"the checkpoint: {stored / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
