"""Metrics of example rows, and their statistics."""
