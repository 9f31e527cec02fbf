"""Tool calls in `fata serve`, in each family's own form: streamed, forced and strict."""

import json
from contextlib import ExitStack
from functools import cache

import pytest
from fata_server import CHAT, USER, Server, gist, recite
from puppet import cue, write_puppet
from reply_forms import CLOCK, FORMS, INTEGER, PLAN, STRING, TIDE, TOOLS, Form, tool

jsonschema = pytest.importorskip("jsonschema")

# Only its response template describes this form, since its chat template shows no call.
INVENTED = Form(
    "<run><to {{ f.name }}>{% for k, v in f.arguments.items() %}<{{ k }}>"
    "{{ v if v is string else v | tojson }}</arg>{% endfor %}</run>",
    ["<run>", "</run>", "<muse>", "</muse>"],
    think=("<muse>", "</muse>"),
)
RESPONSE_TEMPLATE = {
    "start_anchor": "[assistant]",
    "fields": {
        "thinking": {"open": "<muse>", "close_pattern": r"</muse>\s*"},
        "tool_calls": {
            "open_pattern": r"\s*<run>\s*<to (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</arg>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}
ALL = FORMS | {"invented": INVENTED}
SPELLED_SCRIPTS = {"all": ([PLAN, CLOCK, TIDE], "", "Hm"), "text": ([], "So 1 < 2.", "Hm")}


@pytest.fixture(scope="module")
def serve(build_dir, tmp_path_factory):
    """A puppet's token has one successor, so only a puppet with no script has the markers."""
    with ExitStack() as stack:

        @cache
        def start(name, has_tokens):
            form, folder = ALL[name], tmp_path_factory.mktemp("calls")
            scripts = {key: form.write(*parts) for key, parts in SPELLED_SCRIPTS.items()}
            scripts["one"] = form.write([PLAN])
            scripts["mistyped"] = form.write([("plan", {"code": "a", "days": "many"})])
            # A long list of tools must fit the context.
            template = form.template.replace("tools | tojson", "tools[:4] | tojson")
            added = dict.fromkeys(form.tokens if has_tokens else [], True)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("puppet.END", "<|last|>")  # Harmony has its own use for <|end|>.
                write_puppet(folder, template, {} if has_tokens else scripts, added)
            if name == "invented":
                config = json.loads((folder / "tokenizer_config.json").read_text())
                config["response_template"] = RESPONSE_TEMPLATE
                (folder / "tokenizer_config.json").write_text(json.dumps(config))
            return stack.enter_context(Server(build_dir, folder, folder))

        yield start


def strict(tools):
    return [each | {"function": each["function"] | {"strict": True}} for each in tools]


@pytest.mark.parametrize("name", ALL)
def test_calls_are_read_and_masks_let_them_through(serve, name):
    server = serve(name, False)
    calls = [PLAN, CLOCK, TIDE]
    assert recite(server, "all", tools=TOOLS) == ("Hm", "", calls, "tool_calls")
    assert recite(server, "text", tools=TOOLS) == ("Hm", "So 1 < 2.", [], "stop")
    named = {"type": "function", "function": {"name": "plan"}}
    for options in {"tools": strict(TOOLS)}, {"tools": TOOLS, "tool_choice": named}:
        assert recite(server, "one", max_tokens=2000, **options) == ("", "", [PLAN], "tool_calls")


def test_arguments_come_in_pieces_after_the_name(serve):
    request = {"messages": [USER], "tools": TOOLS, "chat_template_kwargs": {"cue": cue("one")}}
    deltas = [
        event["choices"][0]["delta"] for event in serve("qwen-xml", False).stream(CHAT, request)
    ]
    first, *others = (call for delta in deltas for call in delta.get("tool_calls", []))
    assert (first["index"], first["function"]["name"], "id" in first) == (0, "plan", True)
    assert len(others) > 7
    assert all(call.keys() == {"index", "function"} and call["index"] == 0 for call in others)


LIMITED = {
    "short": STRING | {"minLength": 2, "maxLength": 3},
    "kind": {"enum": ["a b", "", 7, None]},
    "count": {"anyOf": [INTEGER | {"minimum": 3, "maximum": 9}, {"type": "null"}]},
    "never": False,
}
BOUNDED = tool("hard", ["short", "kind"], **LIMITED)
HARD = tool("hard", ["short", "kind", "tree", "extra"], **LIMITED, tree={"$ref": "#/$defs/Tree"})
TREE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Tree"}, "leaf": STRING}}
HARD["function"]["parameters"] |= {"$defs": {"Tree": TREE}}


def closing_biases(form):
    """These end strings and lists soon. A puppet's added tokens follow its end token."""
    closers = [i + 257 for i, text in enumerate(form.tokens) if text not in form.think[0]]
    return dict.fromkeys(map(str, [*b'"]})', *closers]), 100)


@pytest.mark.parametrize("name", FORMS)
def test_a_required_call_fits_its_schema_whatever_the_model_wants(serve, name):
    # Chance would never spell the </parameter> that ends a free string.
    tools = [BOUNDED] if name == "qwen-xml" else [*TOOLS, HARD]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    request = {"messages": [USER], "tools": tools, "tool_choice": "required", "n": 16}
    request |= {"temperature": 20, "seed": 1, "logit_bias": closing_biases(FORMS[name])}
    request |= {"parallel_tool_calls": False, "reasoning_effort": "none"}
    names = set()
    for reply in serve(name, True).json(CHAT, request)["choices"]:
        _, content, calls, finish = gist([reply["message"]], reply["finish_reason"])
        assert (content, finish) == ("", "tool_calls"), content
        [(called, values)] = calls
        jsonschema.validate(values, schemas[called])
        names.add(called)
    assert "hard" in names


@pytest.mark.parametrize("name", ["qwen-xml", "invented"])
def test_a_strict_tool_between_tags_gets_no_wrong_type(serve, name):
    request = {"messages": [USER], "chat_template_kwargs": {"cue": cue("mistyped-bytes")}}
    request |= {"max_tokens": 120}
    replies = [
        serve(name, False).json(CHAT, request | {"tools": tools})["choices"][0]["message"]
        for tools in (TOOLS, strict(TOOLS))
    ]
    assert gist(replies[:1], None)[2] == [("plan", {"code": "a", "days": "many"})]
    assert "days" in json.dumps(replies[1])
    assert "many" not in json.dumps(replies[1])


def test_a_schema_that_a_form_cannot_express_is_refused_by_name(serve):
    for keyword, value in ("anyOf", [{}]), ("additionalProperties", {"$ref": "#"}):
        tools = [tool("f")]
        tools[0]["function"]["parameters"][keyword] = value
        message = serve("glm", True).refusal(CHAT, {"messages": [USER], "tools": strict(tools)})
        assert message.startswith("tools[0].function.parameters.")
        assert message.endswith("in this model's form of calls")


def test_many_strict_tools_fit_and_definitions_cannot_multiply(serve):
    properties = {"a": STRING, "b": INTEGER, "c": {"type": "number"}, "d": {"type": "array"}}
    tools = [*(tool(f"plan{i}", **properties) for i in range(511)), TOOLS[2]]
    server, options = serve("qwen-xml", False), {"max_tokens": 2000}
    assert recite(server, "one", tools=strict(tools), **options)[2] == [PLAN]
    big = tool("big", **{f"k{i}": {"$ref": "#/$defs/A"} for i in range(1000)})
    big["function"]["parameters"]["$defs"] = {"A": {"enum": list(range(1000))}}
    message = server.refusal(CHAT, {"messages": [USER], "tools": strict([big])})
    assert message == "the schema is too large, at tools[0].function.parameters"


def test_harmony_reasons_and_then_fits_a_format(serve):
    request = {"messages": [USER], "response_format": {"type": "json_object"}, "n": 16}
    request |= {"temperature": 20, "seed": 1, "logit_bias": closing_biases(FORMS["harmony"])}
    replies = [
        choice["message"] for choice in serve("harmony", True).json(CHAT, request)["choices"]
    ]
    assert all(isinstance(json.loads(reply["content"]), dict) for reply in replies)
    assert any(reply.get("reasoning_content") for reply in replies)
