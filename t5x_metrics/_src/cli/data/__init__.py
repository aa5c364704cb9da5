"""From the data macros to batches and evaluators. Only `seqio_tasks` imports TensorFlow."""
