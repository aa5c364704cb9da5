import jax
import pytest


@pytest.fixture(autouse=True)
def no_silent_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
