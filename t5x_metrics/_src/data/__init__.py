"""From users' files to batches, in NumPy."""
