"""Evaluation by loss, and by a stream of example rows."""
