import jax
from jax.experimental import multihost_utils

get_local_data = jax.device_get
multihost_assert_equal = multihost_utils.assert_equal
