import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class PjitPartitioner:
    data_partition_spec = PartitionSpec("data")

    def __init__(self, num_partitions):
        self.mesh = Mesh(np.reshape(jax.devices(), (-1, num_partitions)), ("data", "model"))

    def partition(self, fn, in_axis_resources, out_axis_resources, donate_argnums=()):
        inputs, outputs = jax.tree.map(
            lambda spec: NamedSharding(self.mesh, spec), (in_axis_resources, out_axis_resources)
        )
        return jax.jit(
            fn, in_shardings=inputs, out_shardings=outputs, donate_argnums=donate_argnums
        )

    def compile(self, partitioned_fn, *args):
        return partitioned_fn.lower(*args).compile()
