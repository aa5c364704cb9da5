"""seqio, T5X and gin. Only these folders import them, or use their private parts."""
