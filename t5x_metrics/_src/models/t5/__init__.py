"""T5 1.0 and 1.1, and mT5."""
