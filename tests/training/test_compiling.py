"""What a second run finds in JAX's compilation cache."""

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests import logs, tiny_lora, tiny_text

pytestmark = pytest.mark.slow


@pytest.fixture
def cached_programs(tmp_path):
    """Gives JAX an empty cache that keeps even the quickest programs, and lists it."""
    folder = tmp_path / "programs"
    settings = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    before = {name: getattr(jax.config, name) for name in settings}
    configure(settings)
    yield lambda: {path.name for path in folder.glob("*-cache")}
    configure(before)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ["--gin.LORA_RANK=2", "--gin.LR_SCHEDULE=linear"]),
        pytest.param("tied_t5", [], marks=pytest.mark.thorough),
    ],
)
def test_a_new_rate_seed_or_length_compiles_nothing(
    command, tmp_path, cached_programs, family, flags
):
    base = tiny_lora.write_base(tmp_path / "base", family)
    file = tiny_text.write_csv(tmp_path / "train.csv", tiny_text.pairs(32))

    def first_rate(rate, seed, steps):
        run = tmp_path / f"run{seed}"
        command(
            *["train", "--gin_file=finetune.gin", "--gin_file=tests/one_device.gin", *flags],
            *[f"--gin.INITIAL_CHECKPOINT_PATH={base}", f"--gin.TRAIN_FILE={file}"],
            *[f"--gin.LEARNING_RATE={rate}", f"--gin.RANDOM_SEED={seed}"],
            *[f"--gin.TRAIN_STEPS={steps}", "--gin.STATS_PERIOD=1", f"--gin.MODEL_DIR={run}"],
        )
        return logs.rows(run)[0]["learning_rate"]

    assert first_rate(0.25, seed=0, steps=1) == 0.25
    compiled = cached_programs()
    assert any(name.startswith("jit_step") for name in compiled)
    assert first_rate(0.5, seed=1, steps=2) == 0.5
    assert cached_programs() == compiled
