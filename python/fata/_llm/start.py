"""Makes what a job starts from: a chat's prompt, the reader of its reply, and a grammar."""

import json
from collections.abc import Mapping
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

from fata import _abi
from fata._arguments import is_list, wrong_type
from fata._library import call, library
from fata._llm.options import Settings
from fata._llm.tokenizer import Messages, Tokenizer, chat_text, free_with, read_messages

# The server's words, for a chat template that shows no tools.
TOOLS_NOTE = """You may call these functions:
<tools>
{}
</tools>

To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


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
    handle, variables = tokenizer._handle, settings.variables
    chat = read_messages(name, messages)
    if tools := settings.demands.get("tools"):
        if library().fata_reply_form_of(handle).contents.takes_tools:
            variables = variables | {"tools": tools}
        else:
            chat = with_tools_as_text(name, chat, tools)
    prompt = tokenizer._encode("fata_tokenize_chat", chat_text(chat, variables))
    ids, demands = _abi.int32_array(prompt), to_json(settings.demands).encode()
    reader, grammar = c_void_p(), c_void_p()
    call("fata_prepare_reply", handle, ids, len(ids), demands, byref(reader), byref(grammar))
    free_with(reader, "fata_reader_close", handle)
    free_with(grammar, "fata_grammar_free", handle)
    return Start(prompt, grammar, reader)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def with_tools_as_text(
    name: str, messages: list[dict[str, Any]], tools: list[Any]
) -> list[dict[str, Any]]:
    """Writes the tools, the calls and their results into the messages' content."""
    chat: list[dict[str, Any]] = []
    for i, message in enumerate(messages):
        if message.get("role") == "tool":
            result = f"<tool_response>\n{text_of(f'{name}[{i}]', message)}\n</tool_response>"
            if i and messages[i - 1].get("role") == "tool":
                chat[-1]["content"] += f"\n{result}"
            else:
                chat.append({"role": "user", "content": result})
            continue
        if calls := message.pop("tool_calls", None):
            parts = [text_of(f"{name}[{i}]", message), *map(call_as_text, calls)]
            message["content"] = "\n".join(filter(None, parts))
        chat.append(message)
    if not chat or chat[0].get("role") != "system":
        chat.insert(0, {"role": "system"})
    note = TOOLS_NOTE.format("\n".join(map(to_json, tools)))
    chat[0]["content"] = "\n\n".join(filter(None, [text_of(f"{name}[0]", chat[0]), note]))
    return chat


def call_as_text(each: Mapping[str, Any]) -> str:
    function = dict(each.get("function", each))
    if isinstance(function.get("arguments"), str):
        function["arguments"] = json.loads(function["arguments"])
    return f"<tool_call>\n{to_json(function)}\n</tool_call>"


def text_of(name: str, message: Mapping[str, Any]) -> str:
    content: Any = message.get("content") or ""
    if is_list(content) and all(isinstance(part, Mapping) and "text" in part for part in content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise wrong_type(f"the content of {name}", content, "text")
    return content
