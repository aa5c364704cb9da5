import jax

from t5x_metrics import models
from t5x_metrics._src.models.protocol import abilities_of, fitted_to_data
from tests import tiny_text

VOCABULARY = tiny_text.vocabulary()


def test_a_plain_model_is_fitted_as_a_copy():
    model = models.T5Model(tiny_text.CONFIG)
    fitted = fitted_to_data(model, VOCABULARY, VOCABULARY, ["a", "b"])
    assert (fitted.output_vocabulary, fitted.task_names) == (VOCABULARY, ("a", "b"))
    assert (model.output_vocabulary, model.task_names) == (None, ())


def test_a_method_that_was_compiled_in_the_constructor_sees_the_vocabulary():
    class Compiled:
        def __init__(self):
            self.output_vocabulary = None
            self.predict_batch = jax.jit(self.predict_batch)

        def predict_batch(self):
            return self.output_vocabulary.vocab_size

    assert fitted_to_data(Compiled(), VOCABULARY, VOCABULARY).predict_batch() == 30


def test_a_wrapper_is_fitted_and_its_own_method_is_not_passed_by():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def score_batch(self, params, batch):
            return 2 * self.inner.score_batch(params, batch)

    fitted = fitted_to_data(Wrapper(models.T5Model(tiny_text.CONFIG)), VOCABULARY, VOCABULARY)
    assert abilities_of(fitted).output_vocabulary is VOCABULARY
    assert abilities_of(fitted).predict_and_score_batch is None
