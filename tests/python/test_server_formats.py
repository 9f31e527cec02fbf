"""Reasoning, tools and JSON schemas in `fata serve`, with real templates and scripted replies."""

import importlib.util
import json
import random
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from fata_server import CHAT, COMPLETIONS, USER, Server, gist, recite
from jinja2 import Environment
from puppet import END, cue, token, write_puppet

jsonschema = pytest.importorskip("jsonschema")

CITY = {"city": "Zürich </tool_call> 😀"}
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Now", "parameters": PLACE},
    },
    {"type": "function", "function": {"name": "time"}},
]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


def dumps(value, indent=None):
    return json.dumps(value, ensure_ascii=False, indent=indent)


def hermes(name, arguments):
    return f"<tool_call>\n{dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


VALUES = {"a": [-0.5e-7, 0, True, None, {}, []], 'b"': '\\ \n \x01 é > "', "c": {"d": [[1]]}}
WIDE = '{"n": [123456789012345678901234, -99999999999999999999], "s": "}\\u00e9\\""}'
SCRIPTS = {
    "text": " 1 < 2 <tool <think> \n",
    "thought": "<think>\nHm, </th é\n</think>\n\nYes.",
    "opened": f"Hm.\n{token('</think>')}\n\n{{}}",
    "unfinished": "<think>\nHm </",
    "calls": f"<think>\nHm\n</think>\n\n{hermes('weather', CITY)}\n{hermes('time', {})}",
    "mixed": f"Sure.\n\n{hermes('time', {})}\nDone.",
    "unknown": f"So\n{hermes('rain', {})}",
    "broken": '<tool_call>\n{"name": "time", \n</tool_call>',
    "mistyped": f"Sure.\n{hermes('weather', {'city': 7})}",
    "wide": f'<tool_call>{{"arguments": {WIDE} , "name": "time"}}</tool_call>',
    "loose": '<tool_call>{"name": "time", "arguments": {\n"a":\r\n1}}</tool_call>',
    "llama": dumps({"name": "weather", "parameters": CITY}),
    "values": dumps(VALUES, indent=2),
    "open": dumps({"name": "Bob", "nam": 1, "names": 2, 'é"': 3}),
    "renamed": '{"name": "Bob", "name": 1}',
    "respelled": '{"n\\u0061me": 1}',
    "quoted": dumps({"a": '<tool_call>{"name": "time"}</tool_call>'}),
}


OWN_TEMPLATES = {
    "bare": "{{ messages[-1].content }}",
    # It writes calls as Hermes does, and describes only the first tool.
    "unlisted": "{{ tools[0] | tojson if tools }}{% for m in messages %}{{ m.content }}"
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}{% endfor %}",
    "first": "{{ messages[0].content }}>",
}


def template(name):
    if name in OWN_TEMPLATES:
        return OWN_TEMPLATES[name]
    spec = importlib.util.find_spec("trl")
    if spec is None:
        pytest.skip("needs `pip install --no-deps -r tests/requirements-corpus.txt`")
    return (Path(spec.origin).parent / f"chat_templates/{name}.jinja").read_text()


@pytest.fixture(scope="module")
def serve(build_dir, tmp_path_factory):
    """The server of a puppet with this template."""
    with ExitStack() as stack:

        @cache
        def start(name):
            folder = write_puppet(tmp_path_factory.mktemp(name), template(name), SCRIPTS)
            return stack.enter_context(Server(build_dir, folder, folder))

        yield start


BOTH = [("weather", CITY), ("time", {})]
WITH_TOOLS = {"tools": TOOLS}
AS_OBJECT = {"response_format": {"type": "json_object"}}


def untouched(script):
    return "", SCRIPTS[script], [], "stop"


RECITALS = [
    ("qwen3", "text", WITH_TOOLS, untouched("text")),
    ("qwen3", "thought", {}, ("Hm, </th é", "Yes.", [], "stop")),
    ("qwen3", "unfinished", {}, ("Hm </", "", [], "stop")),
    ("qwen3", "calls", WITH_TOOLS, ("Hm", "", BOTH, "tool_calls")),
    (
        "qwen3",
        "calls",
        WITH_TOOLS | {"parallel_tool_calls": False},
        ("Hm", "", BOTH[:1], "tool_calls"),
    ),
    ("qwen3", "mixed", WITH_TOOLS, ("", "Sure.Done.", BOTH[1:], "tool_calls")),
    ("qwen3", "mixed", WITH_TOOLS | {"tool_choice": "none"}, untouched("mixed")),
    ("qwen3", "unknown", WITH_TOOLS, untouched("unknown")),
    ("qwen3", "broken", WITH_TOOLS, untouched("broken")),
    ("llama3_1", "llama", WITH_TOOLS, ("", "", BOTH[:1], "tool_calls")),
    ("llama3_1", "values", WITH_TOOLS, untouched("values")),
    ("smollm2", "calls", WITH_TOOLS, ("Hm", "", BOTH, "tool_calls")),
    # A mask must let a reply that fits through as it is.
    ("qwen3", "values", AS_OBJECT, untouched("values")),
    ("qwen3", "quoted", AS_OBJECT | WITH_TOOLS, untouched("quoted")),
    ("qwen3", "calls", AS_OBJECT | WITH_TOOLS, ("Hm", "", BOTH, "tool_calls")),
    ("qwen3", "calls", WITH_TOOLS | {"tool_choice": "required"}, ("Hm", "", BOTH, "tool_calls")),
    ("qwen3", "text", {"tools": STRICT}, untouched("text")),
    ("qwen3_thinking_2507", "opened", AS_OBJECT, ("Hm.", "{}", [], "stop")),
    (
        "llama3_1",
        "llama",
        WITH_TOOLS | {"tool_choice": "required"},
        ("", "", BOTH[:1], "tool_calls"),
    ),
    ("llama3_1", "mixed", {"tools": STRICT}, untouched("mixed")),
]


def test_replies_split_into_reasoning_content_and_calls(serve):
    for family, script, options, expected in RECITALS:
        assert recite(serve(family), script, **options) == expected, (family, script, options)


# These end strings and lists soon.
CLOSING = {"logit_bias": dict.fromkeys(map(str, b'"]}'), 100), "temperature": 30, "seed": 1}


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "smollm2"])
def test_a_required_call_is_made_whatever_the_model_wants(serve, family):
    named = {"type": "function", "function": {"name": "weather"}}
    for choice, names in ("required", {"weather", "time"}), (named, {"weather"}):
        request = {"messages": [USER], "tools": TOOLS, "tool_choice": choice, "n": 12}
        request |= {"parallel_tool_calls": False, "reasoning_effort": "none"} | CLOSING
        calls = []
        for reply in serve(family).json(CHAT, request)["choices"]:
            assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)
            calls += reply["message"]["tool_calls"]
        assert len({call["id"] for call in calls}) == len(calls) == 12
        assert {call["function"]["name"] for call in calls} == names
        for name, values in gist([{"tool_calls": calls}], None)[2]:
            jsonschema.validate(values, PLACE if name == "weather" else {"const": {}})


def test_a_strict_tool_gets_arguments_that_fit(serve):
    request = {"messages": [USER], "chat_template_kwargs": {"cue": cue("mistyped-bytes")}}
    request |= {"logit_bias": {str(ord('"')): 60}, "parallel_tool_calls": False}
    cities = []
    for tools in TOOLS, STRICT:
        message = serve("qwen3").json(CHAT, request | {"tools": tools})["choices"][0]["message"]
        _, content, [(_, values)], _ = gist([message], None)
        cities.append((content, type(values["city"])))
    assert cities == [("Sure.", int), ("Sure.", str)]


def call_of(arguments):
    return {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}


def history(arguments):
    return [
        {"role": "system", "content": "Be brief."},
        USER,
        {"role": "assistant", "content": "Hello", "reasoning_content": "Early"},
        {"role": "user", "content": "Is it\nwarm?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [call_of(arguments)],
            "reasoning_content": "Late",
        },
        {"role": "tool", "content": "20", "tool_call_id": "1"},
        {"role": "tool", "content": "dry", "tool_call_id": "1"},
    ]


SPELLED = [
    {
        "role": "system",
        "content": "Be brief.\n\nYou may call these functions:\n<tools>\n"
        + "".join(json.dumps(tool, separators=(",", ":")) + "\n" for tool in TOOLS)
        + "</tools>\n\nTo call one, write:\n<tool_call>\n"
        + '{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>',
    },
    *history(None)[1:4],
    {
        "role": "assistant",
        "content": '<tool_call>\n{"name":"weather","arguments":{"city":"é"}}\n</tool_call>',
    },
    {
        "role": "user",
        "content": "<tool_response>\n20\n</tool_response>\n<tool_response>\ndry\n</tool_response>",
    },
]


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "smollm2"])
def test_a_history_renders_as_jinja_does(serve, family):
    server = serve(family)
    environment = Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = dumps
    variables = {"enable_thinking": False, "date_string": "1 May 2030"}
    expected = environment.from_string(template(family)).render(
        messages=SPELLED if family == "smollm2" else history({"city": "é"}),
        tools=TOOLS,
        add_generation_prompt=True,
        bos_token=END,
        **variables,
    )
    messages = history('{"city": "é"}')
    messages[0]["role"] = "developer"
    messages[3]["content"] = [{"type": "text", "text": text} for text in ("Is it", "warm?")]
    messages[4]["content"] = None
    request = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": variables}
    usage = server.json(CHAT, request)["usage"]
    # The prefix cache compares the tokens.
    again = server.json(COMPLETIONS, {"prompt": expected})["usage"]
    assert again["prompt_tokens"] == usage["prompt_tokens"]
    assert again["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


def test_a_named_tool_must_be_offered(serve):
    other = {
        "messages": [USER],
        "tools": TOOLS,
        "tool_choice": call_of("") | {"function": {"name": "x"}},
    }
    assert "names 'x', which is not among" in serve("qwen3").refusal(CHAT, other)


def test_ollama_gets_thinking_and_calls_in_its_own_form(serve):
    # Its API has no variables, but this template ends with the last message.
    request = {"messages": [{"role": "user", "content": cue("calls")}], "tools": TOOLS}
    server = serve("bare")
    lines = [json.loads(line) for line in server.fetch("/api/chat", request).data.splitlines()]
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    for replies in lines, [server.json("/api/chat", request | {"stream": False})]:
        messages = [reply["message"] for reply in replies]
        calls = [call["function"] for m in messages for call in m.get("tool_calls", [])]
        assert [(call["name"], call["arguments"]) for call in calls] == BOTH
        assert "".join(m.get("thinking", "") + m["content"] for m in messages) == "Hm"
    assert server.json("/api/show", {})["capabilities"] == ["completion", "tools", "thinking"]


def test_a_call_keeps_its_own_arguments(serve):
    server = serve("bare")
    for script, text in ("wide", WIDE), ("loose", '{ "a": 1}'):
        request = {"messages": [{"role": "user", "content": cue(script)}], "tools": TOOLS}
        (call,) = server.json(CHAT, request)["choices"][0]["message"]["tool_calls"]
        assert call["function"]["arguments"] == text
        lines = [json.loads(line) for line in server.fetch("/api/chat", request).data.splitlines()]
        (call,) = (call for line in lines for call in line["message"].get("tool_calls", []))
        assert call["function"]["arguments"] == json.loads(text)


def test_integers_beyond_64_bits_are_refused_by_name(serve):
    server = serve("bare")
    for fits in -(2**63), 2**64 - 1, str(10**30):
        (reply,) = server.json(COMPLETIONS, with_schema({"const": fits}))["choices"]
        assert json.loads(reply["text"]) == fits
    for wide in -(2**63) - 1, 2**64, 123456789012345678901234:
        message = server.refusal(COMPLETIONS, with_schema({"enum": [[1, 2], '",', wide]}))
        assert message.endswith("beyond 64 bits at response_format.json_schema.schema.enum[2]")


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "smollm2"])
def test_ollama_continues_a_final_message(serve, family):
    """A cue takes effect only as the prompt's last token."""
    final = {"role": "assistant", "content": "So" + cue("text")}
    request = {"messages": [USER, final], "stream": False}
    assert serve(family).json("/api/chat", request)["message"]["content"] == SCRIPTS["text"]
    assert serve(family).json(CHAT, request)["choices"][0]["message"]["content"] == ""
    final["tool_calls"] = [call_of({})]
    assert serve(family).json("/api/chat", request)["message"]["content"] == ""


def test_a_final_message_that_the_template_hides_is_refused(serve):
    request = {"messages": [USER, {"role": "assistant", "content": "So"}]}
    assert "cannot continue the final message" in serve("first").refusal("/api/chat", request)


def test_a_token_that_ends_a_final_message_and_closes_it_is_split(serve):
    """With the template's closing, the text is two tokens."""
    request = {"messages": [{"role": "assistant", "content": "a<think"}], "stream": False}
    assert 2 < serve("first").json("/api/chat", request)["prompt_eval_count"] <= 7


def test_offsets_count_the_special_tokens_of_an_echo(serve):
    """The text after the first also stands within it."""
    pieces = [END, "e", "n", END, END, "<", cue("text")]
    request = {"prompt": "".join(pieces), "echo": True, "logprobs": 0, "max_tokens": 2}
    (reply,) = serve("bare").json(COMPLETIONS, request)["choices"]
    pieces += reply["logprobs"]["tokens"][len(pieces) :]
    assert reply["text"] == "".join(pieces)
    assert reply["logprobs"]["text_offset"] == [len("".join(pieces[:i])) for i in range(9)]


def with_schema(schema):
    form = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
    return {"prompt": "a", "max_tokens": 600, "response_format": form}


NODE = {
    "type": "object",
    "properties": {
        "n": {"type": "integer"},
        "next": {"anyOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]},
    },
    "required": ["n", "next"],
}
SCHEMAS = [
    {},
    {"type": "integer"},
    {"type": "integer", "exclusiveMinimum": 2**55 + 1, "maximum": 2**55 + 120},
    {"type": "integer", "minimum": -1e30, "exclusiveMaximum": -907.5},
    {"type": ["number", "boolean", "null"]},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "enum": ['a"', "a", "é\n", 7], "description": "Any"},
    {"anyOf": [{"const": None}, {"const": {"a": [1.5]}}, {"type": "string", "maxLength": 1}]},
    {"items": {"anyOf": [{"type": "integer"}, {"type": "number"}]}, "minItems": 40, "maxItems": 41},
    {"type": "array", "items": False},
    {"type": "object", "additionalProperties": {"type": "array", "maxItems": 1}},
    {
        "properties": {"a": {"type": "null"}, 'b"': True, "c": {"enum": [1, 12]}, "d": False},
        "required": ["c", "e"],
        "additionalProperties": {"type": "boolean"},
    },
    {
        "properties": {key: {"type": "null"} for key in ["a", "ab", "b"]},
        "additionalProperties": False,
    },
    {
        "properties": {key: {"type": "null"} for key in ["", "u", "\\", '"', "{"]} | {"]": False},
        "additionalProperties": {"type": "array", "maxItems": 0},
    },
    {"allOf": [{"$ref": "#/$defs/a~1b"}], "$defs": {"a/b": NODE}},
    {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
    {"enum": [f"value {i}" for i in range(2000)]},
]


def test_random_replies_fit_their_schema(serve):
    """The puppet's tokens straddle the syntax, and at this temperature any of them may come."""
    for schema in SCHEMAS:
        request = with_schema(schema) | CLOSING | {"n": 16, "temperature": 100}
        request["logit_bias"] = dict.fromkeys(map(str, b'"]}\\u{[,\xe0\xed\xf4'), 100)
        replies = serve("qwen3").json(COMPLETIONS, request)["choices"]
        texts = [reply["text"] for reply in replies if reply["finish_reason"] == "stop"]
        assert len(texts) > 8, schema
        validator = jsonschema.Draft202012Validator(schema)
        for text in texts:
            validator.validate(json.loads(text))
            assert "\ufffd" not in text
        assert len(set(texts)) > 1 or schema.get("items") is False


def test_open_objects_take_keys_that_they_do_not_name(serve):
    def reply(script, schema):
        request = with_schema({"type": "object"} | schema) | {"prompt": cue(script + "-bytes")}
        return serve("bare").json(COMPLETIONS, request | {"max_tokens": 200})["choices"][0]["text"]

    named = {"properties": {"name": {"type": "string"}}}
    integers = named | {"additionalProperties": {"type": "integer"}}
    for schema in [
        {},
        {"properties": {}},
        {"properties": {}, "additionalProperties": True},
        {"required": ["name"], "additionalProperties": {}},
        named | {"additionalProperties": True},
        integers,
        integers | {"required": ["name"]},
    ]:
        assert reply("open", schema) == SCRIPTS["open"], schema
    assert reply("values", named | {"additionalProperties": True}) == SCRIPTS["values"]
    for schema in named, named | {"additionalProperties": False}:
        assert '"nam"' not in reply("open", schema)
    # A free key is never a named one, whose value would then escape its own schema.
    assert reply("renamed", integers).count('"name"') == 1
    assert "name" not in json.loads(reply("respelled", integers))


def test_every_integer_within_the_bounds_can_come(serve):
    for bounds, expected in [((-3, 12), range(-3, 13)), ((97.5, 112), range(98, 113))]:
        item = {"type": "integer", "minimum": bounds[0], "maximum": bounds[1]}
        request = with_schema({"items": item, "minItems": 100, "maxItems": 100})
        request |= {"n": 8, "temperature": 100, "seed": 1, "max_tokens": 3000}
        replies = serve("bare").json(COMPLETIONS, request)["choices"]
        assert {n for reply in replies for n in json.loads(reply["text"])} == set(expected)


def test_biases_cannot_ban_all_that_a_format_allows(build_dir, tmp_path):
    def asking(bias):
        return with_schema({"const": 7}) | {"logit_bias": dict.fromkeys(map(str, range(256)), bias)}

    with Server(build_dir, tmp_path, write_puppet(tmp_path, "", {})) as server:
        for temperature in 0, 1:
            reply = server.json(COMPLETIONS, asking(-100) | {"temperature": temperature})
            assert json.loads(reply["choices"][0]["text"]) == 7
        assert "expected a number from -100 to 100" in server.refusal(COMPLETIONS, asking(-1e300))


def test_a_format_may_end_by_a_token_that_has_text(build_dir, tmp_path):
    config = write_puppet(tmp_path, "", {}) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": ord("$")}))
    request = with_schema({"enum": [1, 12]}) | {"temperature": 0}
    request["logit_bias"] = {str(ord("$")): 100, str(ord("1")): 50}
    with Server(build_dir, tmp_path, tmp_path) as server:
        (reply,) = server.json(COMPLETIONS, request)["choices"]
    assert (reply["text"], reply["finish_reason"]) == ("1", "stop")


def chain(length, link):
    parts = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": parts | {str(length): {"type": "null"}}}


BAD_SCHEMAS = [
    ({"properties": {"a": {"pattern": "(?<=a)b"}}}, "schema.properties.a.pattern is not supported"),
    ({"pattern": "(a"}, "a ( that is never closed"),
    ({"pattern": "^[ab]*a[ab]{40}$"}, "too complex"),
    ({"type": "integer", "minimum": 0.1, "exclusiveMaximum": 1}, "allows no value"),
    ({"oneOf": [{}, {}]}, "allows no value"),
    ({"type": "array", "uniqueItems": True}, "schema.uniqueItems is supported only"),
    ({"contains": {}}, "schema.contains is not supported"),
    ({"type": "text"}, 'type is "text"'),
    ({"minItems": -1}, "minItems is -1; expected a whole number from 0"),
    ({"required": ["a"], "additionalProperties": False}, "allows no value"),
    ({"$ref": "other.json"}, "the address of a part of this schema"),
    ({"anyOf": [{"items": {"$ref": "#"}}, {"$ref": "#"}]}, "leads back to itself"),
    (chain(200, lambda ref: {"allOf": [ref]}), "deeper than the limit of 200"),
    ({"allOf": [{"anyOf": [{"required": [f"{a}{i}"]} for a in "ab"]} for i in range(30)]}, "large"),
]


def test_schemas_that_would_not_be_enforced_are_refused(serve):
    server = serve("qwen3")
    for schema, cause in BAD_SCHEMAS:
        assert cause in server.refusal(COMPLETIONS, with_schema(schema))
    tools = [{"type": "function", "function": {"name": "a", "parameters": BAD_SCHEMAS[0][0]}}]
    assert server.fetch(CHAT, {"messages": [USER], "tools": tools}).status == 200
    message = server.refusal(CHAT, {"messages": [USER], "tools": tools, "tool_choice": "required"})
    assert message.startswith("tools[0].function.parameters.properties.a.pattern is not supported")


def test_any_of_512_strict_tools_can_be_called(serve):
    def parameters(i):
        values = {"id": {"type": "integer", "minimum": i, "maximum": i}}
        values["day"] = {"type": "string", "format": "date"}
        values["code"] = {"type": "string", "pattern": f"^{i}[a-z]{{2}}$"}
        values |= {f"note{j}": {"type": "string", "maxLength": j} for j in range(10)}
        return {"type": "object", "properties": values, "required": ["id", "day", "code"]}

    functions = [{"name": f"f{i}", "strict": True, "parameters": parameters(i)} for i in range(512)]
    request = {"messages": [USER], "tool_choice": "required", "parallel_tool_calls": False, "n": 12}
    request["tools"] = [{"type": "function", "function": f} for f in functions]
    replies = serve("unlisted").json(CHAT, request | CLOSING)["choices"]
    calls = gist([{"tool_calls": [reply["message"]["tool_calls"][0] for reply in replies]}], None)[
        2
    ]
    assert len({name for name, _ in calls}) > 1
    for name, values in calls:
        jsonschema.validate(values, parameters(int(name[1:])))


ODD_VALUES = [None, True, -1, 0, 2.5, 10**30, "", "\0", "#", "é" * 300, [], [[]], [None], {}, NODE]


def mutate(value, draw):
    """Replaces or drops one part, at any depth."""
    if not (isinstance(value, dict | list) and value and draw.random() < 0.85):
        return draw.choice(ODD_VALUES)
    copy = value.copy()
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutate(value[key], draw)
    if draw.random() < 0.1:
        del copy[key]
    return copy


def test_damaged_requests_get_a_reply_or_a_refusal(serve):
    server, draw = serve("bare"), random.Random(0)
    chat = {"messages": history("{}"), "tools": STRICT}
    options = {"stop": ["a"], "seed": 1, "top_p": 0.5}
    named = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    statuses = set()
    for _ in range(1000):
        schema = draw.choice(SCHEMAS[:-1])
        path, request = draw.choice(
            [
                (CHAT, chat | named | {"chat_template_kwargs": {"cue": "a"}} | AS_OBJECT),
                (COMPLETIONS, with_schema(schema)),
                (COMPLETIONS, options | {"prompt": [[1], "a"], "logit_bias": {"1": 1}, "n": 2}),
                ("/api/chat", chat | {"think": True}),
                ("/api/generate", {"prompt": "a", "system": "b", "format": schema}),
            ]
        )
        request = mutate(request, draw)
        if isinstance(request, dict):
            short = {"options": options | {"num_predict": 2}, "stream": False}
            request = request | (short if path.startswith("/api") else {"max_tokens": 2})
        response = server.fetch(path, json.dumps(request).encode())
        assert ("error" in json.loads(response.data.decode())) == (response.status != 200)
        statuses.add(response.status)
    assert statuses == {200, 400}
