"""Makes what a job starts from: a chat's prompt, the reader of its reply, and a grammar."""

import json
from collections.abc import Mapping
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

from fata import _abi
from fata._library import call
from fata._llm.options import Settings
from fata._llm.tokenizer import Messages, Tokenizer, chat_text, free_with, read_messages


class Start(NamedTuple):
    prompt: list[int]
    grammar: c_void_p | None = None
    reader: c_void_p | None = None  # Each reply takes a twin of it.


def start_text(tokenizer: Tokenizer, prompt: list[int], schema: Mapping[str, Any]) -> Start:
    text, grammar = to_json(schema).encode(), c_void_p()
    call("fata_grammar_from_schema", tokenizer._handle, text, len(text), byref(grammar))
    free_with(grammar, "fata_grammar_free", tokenizer._handle)
    return Start(prompt, grammar)


def start_chat(tokenizer: Tokenizer, name: str, messages: Messages, settings: Settings) -> Start:
    handle, chat = tokenizer._handle, read_messages(name, messages)
    if settings.has_tools:
        variables = settings.variables | {"tools": settings.demands.get("tools")}
        prompt = tokenizer._encode("fata_tokenize_history", chat_text(chat, variables))
    else:
        prompt = tokenizer._encode("fata_tokenize_chat", chat_text(chat, settings.variables))
    ids, demands = _abi.int32_array(prompt), to_json(settings.demands).encode()
    reader, grammar = c_void_p(), c_void_p()
    call("fata_prepare_reply", handle, ids, len(ids), demands, byref(reader), byref(grammar))
    free_with(reader, "fata_reader_close", handle)
    free_with(grammar, "fata_grammar_free", handle)
    return Start(prompt, grammar, reader)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
