"""fata.LLM's chats with reasoning, tools and schemas."""

import gc
import json
from typing import Literal

import fata
import jsonschema
import pydantic
import pytest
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
        results = [{"role": "tool", "content": text} for text in ("High", [{"text": "Noon"}])]
        chat = [{"role": "system", "content": "Be brief."}, *HI, reply.message, *results]
        prompt = llm.tokenizer.decode(llm.chat(chat, tools=TOOLS).prompt_tokens)
    assert calls_of(reply) == [TIDE, CLOCK] and "tool_calls" in chat[2]
    assert prompt.startswith("[system]Be brief.\n\nYou may call") and json.dumps(TOOLS[0]) in prompt
    responses = "<tool_response>\nHigh\n</tool_response>\n<tool_response>\nNoon\n</tool_response>"
    assert prompt.endswith(f"[user]Hi[assistant]{written}[user]{responses}")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"schema": "{}"}, TypeError, "schema is of type str"),
        ({"schema": {"type": "word"}}, fata.InvalidError, r"messages\[1\]: schema.*type"),
        ({"tools": [print]}, TypeError, "tools is of type list, expected a list of dicts"),
        ({"tools": [{"name": "a"}]}, fata.InvalidError, r"tools\[0\].function is missing"),
        ({"tool_choice": "required"}, fata.InvalidError, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "moon"}, fata.InvalidError, "'moon' is not among"),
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
