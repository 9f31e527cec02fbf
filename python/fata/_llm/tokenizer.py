"""The Tokenizer class."""

import json
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_int32, c_size_t, c_void_p
from typing import Any, Protocol

from fata import _abi
from fata._arguments import INT32_MAX, c_string, is_list, plain, read_bool, read_integer, wrong_type
from fata._library import (
    FileError,
    UnsupportedError,
    call,
    interruptible,
    library,
    quick_library,
    take_bytes,
)

Messages = Sequence[Mapping[str, Any]]


class LoadedTokenizer(Protocol):
    """A loaded transformers tokenizer."""

    @property
    def save_pretrained(self) -> Any: ...


class Tokenizer:
    """A model's tokenizer and chat template, which any number of threads may use. The methods and
    their keywords have transformers' names.

    source: A folder, a GGUF file, a Hugging Face id or a loaded transformers tokenizer.
    """

    def __init__(self, source: str | os.PathLike[str] | LoadedTokenizer) -> None:
        self._handle = c_void_p()
        if isinstance(source, str | os.PathLike):
            self._open(source)
            return
        # A model has save_pretrained too.
        if not (hasattr(source, "save_pretrained") and hasattr(source, "tokenize")):
            raise wrong_type("tokenizer", source, "a folder, an id or a transformers tokenizer")
        with tempfile.TemporaryDirectory(prefix="fata-tokenizer-") as folder:
            source.save_pretrained(folder)
            try:
                self._open(folder)
            except FileError as error:
                raise UnsupportedError(
                    f"a {type(source).__name__} saves no files that Fata reads; pass a fast "
                    "tokenizer"
                ) from error

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise wrong_type("text", text, "a str")
        adds = read_bool("add_special_tokens", add_special_tokens)
        return self._encode("fata_tokenize" if adds else "fata_tokenize_bare", text)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Passes over an id that has no text."""
        tokens, text, length = _abi.int32_array(read_ids("ids", ids)), c_void_p(), c_size_t()
        spells = not read_bool("skip_special_tokens", skip_special_tokens)
        call(
            "fata_detokenize", self._handle, tokens, len(tokens), spells, byref(text), byref(length)
        )
        return take_bytes(text, length.value).decode()

    def apply_chat_template(
        self, messages: Messages, *, add_generation_prompt: bool = False, **variables: Any
    ) -> list[int]:
        """The ids of a conversation. The other keywords, such as `tools` and
        `continue_final_message`, are the template's variables."""
        variables["add_generation_prompt"] = add_generation_prompt
        text = chat_text(read_messages("messages", messages), variables)
        return self._encode("fata_tokenize_chat", text)

    def _open(self, source: str | os.PathLike[str]) -> None:
        name, handle = c_string("tokenizer", source), self._handle

        def work(stop: Any) -> None:
            progress = _abi.ProgressFn(lambda *_: not stop.is_set())
            call("fata_tokenizer_open", name, progress, None, byref(handle))
            free_with(handle, "fata_tokenizer_close")

        interruptible(work)

    def _encode(self, function: str, text: str) -> list[int]:
        data, ids, count = text.encode(), POINTER(c_int32)(), c_size_t()
        call(function, self._handle, data, len(data), byref(ids), byref(count))
        try:
            return ids[: count.value]
        finally:
            library().fata_free(ids)


def free_with(handle: c_void_p, function: str, owner: object = None) -> None:
    """Frees the library's object once nothing refers to its handle, and keeps `owner` until then.
    That is left undone at exit, when a request may still be using it."""
    free, address = getattr(quick_library(), function), handle.value
    if address:
        weakref.finalize(handle, lambda _: free(address), owner).atexit = False


def read_ids(name: str, value: object, expected: str = "a list of token ids") -> list[int]:
    ids = plain(value)
    if not is_list(ids):
        raise wrong_type(name, value, expected)
    # A batch may have millions of ids, so they are checked one by one only to name a wrong one.
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= INT32_MAX:
        return list(ids)
    return [read_integer(f"{name}[{i}]", token, 0) for i, token in enumerate(ids)]


def read_messages(name: str, messages: Messages) -> list[dict[str, Any]]:
    if not is_list(messages):
        raise wrong_type(name, messages, "a list of dicts with a role and content")
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise wrong_type(f"{name}[{i}]", message, "a dict with a role and content")
    return [dict(message) for message in messages]


def chat_text(messages: Messages, variables: Mapping[str, Any]) -> str:
    """The JSON that fata_tokenize_chat takes."""
    return json.dumps({**variables, "messages": messages}, ensure_ascii=False, allow_nan=False)
