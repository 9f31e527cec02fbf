"""Checks a caller's arguments, and names the one that is wrong."""

import operator
import os
from collections.abc import Sequence
from typing import Any

from fata._library import InvalidError

INT32_MAX = 2**31 - 1


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{name} is of type {type(value).__name__}, expected {expected}")


def plain(value: Any) -> Any:
    """Converts an array or a tensor to a list, and returns anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def read_integer(name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    """Checks the range too, since ctypes silently wraps an integer that does not fit."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(name, value, "an int")
    number = operator.index(value)
    if not least <= number <= most:
        raise InvalidError(f"{name} is {number}, expected {least} to {most}")
    return number


def read_count(name: str, value: object) -> int:
    """A positive int. None becomes 0, which asks the library for its default."""
    return 0 if value is None else read_integer(name, value, 1)


def read_real(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise wrong_type(name, value, "a float")
    number = float(value)
    if not least <= number <= most:
        raise InvalidError(f"{name} is {number:g}, expected {least:g} to {most:g}")
    return number


def read_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, value, "a bool")
    return value


def c_string(name: str, text: str | os.PathLike[str]) -> bytes:
    data = os.fsencode(text)
    if b"\0" in data:
        raise InvalidError(f"{name} has a NUL character")
    return data
