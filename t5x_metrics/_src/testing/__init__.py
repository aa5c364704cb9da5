"""Checks for the authors of metrics and models."""
