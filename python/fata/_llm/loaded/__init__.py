"""Runs a model that transformers has loaded, with its parameters as external weights.

These modules import PyTorch, so they are imported only once a caller has passed such a model."""
