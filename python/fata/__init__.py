"""Fata compiles language models and tensor programs into single GPU kernels."""

from fata._library import DeviceError, FataError, InvalidError, UnsupportedError
from fata._llm import LLM, Reply

__all__ = ["LLM", "DeviceError", "FataError", "InvalidError", "Reply", "UnsupportedError"]
