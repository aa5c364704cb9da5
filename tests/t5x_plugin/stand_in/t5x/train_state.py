import flax.core
import flax.struct
import jax

from t5x.optimizers import Optimizer


class FlaxOptimTrainState(flax.struct.PyTreeNode):
    optimizer: Optimizer
    flax_mutables: flax.core.FrozenDict = flax.struct.field(default_factory=flax.core.FrozenDict)

    @property
    def step(self):
        return self.optimizer.step

    @property
    def params(self):
        return self.optimizer.target

    def apply_gradient(self, grads, learning_rate):
        """As in T5X, an optax optimiser keeps to its own rate, and the mutable state is lost."""
        rate = self.optimizer.rate
        params = jax.tree.map(lambda param, grad: param - rate * grad, self.params, grads)
        return FlaxOptimTrainState(Optimizer(params, self.step + 1, rate))

    def replace_step(self, step):
        return self.replace(optimizer=self.optimizer.replace(step=step))

    def replace_flax_mutables(self, flax_mutables):
        return self.replace(flax_mutables=flax_mutables)
