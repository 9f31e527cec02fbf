"""Fata compiles language models and tensor programs into single GPU kernels."""

from fata._library import DeviceError, FataError, InvalidError, UnsupportedError

__all__ = ["DeviceError", "FataError", "InvalidError", "UnsupportedError"]
