"""Decoder-only models: one network, configured by family."""
