"""fata.LLM's chats with reasoning, tools and schemas."""

import gc
import json
from typing import Literal

import fata
import jsonschema
import pydantic
import pytest
from fata_server import Server
from puppet import cue, token, write_puppet
from reply_forms import CLOCK, FORMS, TIDE, TOOLS
from test_llm import joined, open_cpu

HI = [{"role": "user", "content": "Hi"}]


class Tide(pydantic.BaseModel):
    town: Literal["Ystad", "Łeba"]
    metres: int = pydantic.Field(ge=0, le=9)


def function(name, **more):
    parameters = Tide.model_json_schema() | {"additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters} | more}


def open_puppet(folder, form, scripts, template=None):
    """Only the tags of reasoning are tokens: a puppet can say each token in only one place."""
    for tag in "<think>", "</think>":
        scripts = {name: text.replace(tag, token(tag)) for name, text in scripts.items()}
    return open_cpu(write_puppet(folder, template or FORMS[form].template, scripts), threads=1)


def playing(name, **variables):
    return {"variables": {"cue": cue(name), **variables}}


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("form", ["hermes", "qwen-xml"])
def test_a_batch_of_chats_is_split_into_its_parts(tmp_path, form):
    write = FORMS[form].write
    scripts = {
        "calls": write([TIDE, CLOCK], "So\n", "Hm é"),
        "text": "No need.",
        "cut": write([TIDE]),
    }
    with open_puppet(tmp_path, form, scripts) as llm:
        each = [playing("calls"), playing("text"), playing("cut") | {"max_tokens": 5}]
        calls, text, cut = llm.chat([HI] * 3, each, tools=TOOLS)
        assert joined(llm.stream_chat(HI, tools=TOOLS, **each[0])) == calls
        assert llm.chat(HI, tools=TOOLS, n=2, temperature=0, **each[0]) == [calls] * 2
        unread = llm.chat(HI, tools=TOOLS, tool_choice="none", **each[0])
        result = {"role": "tool", "tool_call_id": calls.tool_calls[0].id, "content": "High"}
        again = llm.chat([*HI, calls.message, result], tools=TOOLS, **each[0])
        assert write([TIDE, CLOCK]) + "[tool]High" in llm.tokenizer.decode(again.prompt_tokens)
    assert (calls.reasoning, calls.content, calls_of(calls)) == ("Hm é", "So", [TIDE, CLOCK])
    assert (calls.text, calls.finish_reason) == (scripts["calls"], "tool_calls")
    assert len({call.id for call in calls.tool_calls + again.tool_calls}) == 4
    assert text.message == {"role": "assistant", "content": "No need."}
    assert (cut.content, cut.tool_calls, cut.finish_reason) == (cut.text, (), "length")
    assert (unread.tool_calls, bytes(unread.prompt_tokens[:-1])) == ((), b"[user]Hi")


def test_a_schema_leaves_the_reasoning_free(tmp_path):
    with open_puppet(tmp_path, "hermes", {"a": "<think>Not JSON</think>Nor this"}) as llm:
        free = llm.chat(HI, schema=Tide, **playing("a"))
        direct = llm.chat(HI, schema=Tide, **playing("a", enable_thinking=False))
        raw = llm.generate(cue("a"), schema=Tide)
    assert (free.reasoning, direct.reasoning, raw.content) == ("Not JSON", "", None)
    for text in free.content, direct.text, raw.text:
        Tide.model_validate_json(text)


@pytest.mark.parametrize("form", ["hermes", "qwen-xml", "llama"])
def test_a_required_call_fits_its_tool(tmp_path, form):
    tools = [function("ebb"), function("flood")]
    choices = ["required", "flood", {"type": "function", "function": {"name": "ebb"}}]
    with open_puppet(tmp_path, form, {"a": "No."}) as llm:
        each = [{"tool_choice": choice} for choice in choices]
        replies = llm.chat(
            [HI] * 3, each, tools=tools, max_tokens=400, **playing("a", thinking=False)
        )
    assert [reply.tool_calls[0].name for reply in replies[1:]] == ["flood", "ebb"]
    for reply in replies:
        assert reply.finish_reason == "tool_calls"
        Tide.model_validate(reply.tool_calls[0].arguments)


def test_a_template_without_tools_is_told_of_them(tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    written = FORMS["hermes"].write([TIDE, CLOCK])
    with open_puppet(tmp_path, None, {"a": written}, template) as llm:
        reply = llm.chat(HI, tools=TOOLS, **playing("a"))
        results = [
            {"role": "tool", "content": text}
            for text in ("High", [{"type": "text", "text": "Noon"}])
        ]
        chat = [{"role": "system", "content": "Be brief."}, *HI, reply.message, *results]
        prompt = llm.tokenizer.decode(llm.chat(chat, tools=TOOLS).prompt_tokens)
    assert calls_of(reply) == [TIDE, CLOCK] and "tool_calls" in chat[2]
    assert prompt.startswith("[system]Be brief.\n\nYou may call") and compact(TOOLS[0]) in prompt
    responses = "<tool_response>\nHigh\n</tool_response>\n<tool_response>\nNoon\n</tool_response>"
    calls = (compact({"name": name, "arguments": values}) for name, values in (TIDE, CLOCK))
    shown = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    assert prompt.endswith(f"[user]Hi[assistant]{shown}[user]{responses}")


@pytest.mark.parametrize(
    "check",
    [
        "m.role == 'system'",
        "loop.previtem and loop.previtem.role == m.role",
        "m.tool_calls and m.tool_calls | length > 1",
    ],
)
@pytest.mark.parametrize("shows_tools", [False, True])
def test_a_chat_with_tools_gets_the_servers_prompt(build_dir, tmp_path, check, shows_tools):
    template = f"{{% for m in messages %}}{{{{ raise_exception('no') if {check} }}}}{{% endfor %}}"
    plain = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    template += FORMS["hermes"].template if shows_tools else plain
    called = {"type": "function", "function": {"name": "tide", "arguments": '{"town": "Ystad"}'}}
    chat = [*HI, {"role": "assistant", "content": None, "tool_calls": [called] * 2}]
    chat += [{"role": "tool", "content": "High"}, {"role": "tool", "content": {"m": 2}}, *HI]
    with open_puppet(tmp_path, None, {}, template) as llm, Server(build_dir, *[tmp_path] * 2) as s:
        for choice in "auto", "none":
            options = {"tools": TOOLS, "tool_choice": choice}
            prompt = llm.chat(chat, **options).prompt_tokens
            assert prompt == s.json("/tokenize", {"messages": chat} | options)["tokens"]
            assert llm.tokenizer.decode(prompt).count("Ystad") == 2


def test_a_chat_with_tools_keeps_its_own_keys_and_prints_nothing(tmp_path, capfd):
    template = "{% for m in messages %}{{ m.mood }}{{ m.content }}{% endfor %}"
    with open_puppet(tmp_path, None, {}, template) as llm:
        reply = llm.chat([HI[0] | {"mood": "Glad:"}], tools=TOOLS)
        assert llm.tokenizer.decode(reply.prompt_tokens).endswith("Glad:Hi")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("stop", "text", "reasoning", "content"),
    [
        ("Note:", "<think>A Note: due</think>Seven. ", "A Note: due", "Seven. "),
        ("</think>", "<think>A Note: due", "A Note: due", ""),
    ],
)
def test_stop_strings_apply_to_the_content_or_are_tags(tmp_path, stop, text, reasoning, content):
    with open_puppet(tmp_path, "hermes", {"a": "<think>A Note: due</think>Seven. Note: x"}) as llm:
        options = {"stop": ["never", stop], **playing("a")}
        reply = llm.chat(HI, **options)
        assert joined(llm.stream_chat(HI, **options)) == reply
    assert (reply.text, reply.reasoning, reply.content) == (text, reasoning, content)
    assert (reply.finish_reason, reply.stop_reason) == ("stop", stop)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"schema": "{}"}, TypeError, "schema is of type str"),
        ({"schema": {"type": "word"}}, fata.InvalidError, r"messages\[1\]: schema.*type"),
        ({"tools": [print]}, TypeError, "tools is of type list, expected a list of dicts"),
        ({"tools": [{"name": "a"}]}, fata.InvalidError, r"tools\[0\].function is missing"),
        ({"tool_choice": "required"}, fata.InvalidError, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "moon"}, fata.InvalidError, "'moon', which is not among"),
        ({"tool_choice": True}, TypeError, "tool_choice is of type bool"),
    ],
)
def test_wrong_tools_and_schemas_are_named(tmp_path, options, error, message):
    with open_puppet(tmp_path, "hermes", {}) as llm, pytest.raises(error, match=message):
        llm.chat([HI, HI], [{}, options])


def test_a_stream_outlives_its_model_and_tokenizer(tmp_path):
    llm = open_puppet(tmp_path, "hermes", {"a": "Text"})
    stream = llm.stream_chat(HI, schema=Tide, tools=TOOLS, **playing("a"))
    next(stream)
    llm.close()
    gc.collect()
    with pytest.raises(fata.InvalidError, match="closed"):
        list(stream)


def test_a_real_model_fills_in_schemas_and_calls(smollm2):
    ask = [{"role": "user", "content": "How high is the tide in Ystad?"}]
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}
    each = [{"schema": schema, "n": 2}, {"tools": [function("tide")], "tool_choice": "tide"}]
    with open_cpu(smollm2) as llm:
        lists, [called] = llm.chat([ask, ask], each, seed=0, max_tokens=80)
    for reply in lists:
        jsonschema.validate(json.loads(reply.content), schema)
    assert Tide.model_validate(called.tool_calls[0].arguments).town == "Ystad"
