"""Chats as clients replay them, through real templates that are strict about their form."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from fata_server import Server
from puppet import END, write_puppet


def say(role, content, **more):
    return {"role": role, "content": content} | more


def calling(*calls, content=None, **more):
    """Each call is an id and its arguments."""
    listed = [{"id": id, "function": {"name": "tide", "arguments": given}} for id, given in calls]
    return say("assistant", content, tool_calls=listed, **more)


def result(id, content):
    return say("tool", content, tool_call_id=id)


def town(word):
    return json.dumps({"town": word})


# Each word that is Q and a digit must be in the prompt.
ASK = say("user", "Q0")
HISTORIES = {
    "two systems": [say("system", "Q1"), say("developer", "Q2"), ASK],
    "late system": [ASK, say("assistant", "Q1"), say("system", "Q2"), say("user", "Q3")],
    "last system": [say("system", "Q1"), ASK, say("system", "Q2")],
    "only system": [say("system", "Q0")],
    "greeting": [say("system", "Q2"), say("assistant", "Q1"), ASK],
    "neighbours": [ASK, say("user", "Q1"), say("assistant", "Q2"), say("assistant", "Q3"), ASK],
    "empty": [say("user", ""), say("assistant", None), ASK, calling(("a", "")), result("a", "")],
    "parallel": [
        ASK,
        calling(("call_" + "a" * 24, town("Q1")), ("b", town("Q2")), reasoning="Hm"),
        result("b", "Q4"),
        result("call_" + "a" * 24, "Q3"),
    ],
    "text and reasoning": [
        ASK,
        calling(("a", town("Q1")), content="So", reasoning_content="Hm"),
        result("a", [{"type": "text", "text": "Q2"}, {"type": "image_url"}]),
    ],
    "user after result": [ASK, calling(("a", "{}")), result("a", "Q1"), say("user", "Q2")],
    "no result": [ASK, calling(("a", town("Q1"))), say("user", "Q2")],
    "no call": [result("a", "Q1"), ASK],
    "no ids": [ASK, calling((None, {"town": "Q1"})), say("tool", {"tide": "Q2"}, tool_name="tide")],
    "cut arguments": [ASK, calling(("a", '{"town": "Q1')), result("a", "Q2")],
    "legacy": [
        ASK,
        say("assistant", None, function_call={"name": "tide", "arguments": town("Q1")}),
        say("function", "Q2", name="tide"),
    ],
}
PLACE = {"type": "object", "properties": {"town": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Q9", "parameters": PLACE}},
    {"type": "function", "function": {"name": "clock"}},
]


def real_templates():
    """Those of models that see images want lists of parts."""
    spec = importlib.util.find_spec("trl")
    paths = Path(spec.origin).parent.glob("chat_templates/*.jinja") if spec else []
    return sorted(p for p in paths if not re.search("_training|idefics|llava|smolvlm", p.name))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_puppet(tmp_path_factory.mktemp("model"), "", {})
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": END, "eos_token": END}))
    return folder


@pytest.mark.parametrize("template", real_templates(), ids=lambda path: path.stem)
def test_every_history_is_shown_whole(build_dir, tmp_path, model, template):
    lost = {}
    with Server(build_dir, tmp_path, model, "--chat-template", template) as server:
        for name, messages in HISTORIES.items():
            prompt = server.prompt_of(messages, tools=TOOLS, reasoning_effort="medium")
            words = re.findall(r"Q\d", json.dumps([messages, TOOLS]))
            lost[name] = [word for word in words if word not in prompt]
    assert {name: words for name, words in lost.items() if words} == {}


STRICT = """{% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('order') }}{% endif %}
[{{ m.role }}]{{ m.content }}{% endfor %}"""


def test_tools_and_results_fit_a_template_of_two_roles_that_alternate(build_dir, tmp_path):
    with Server(build_dir, tmp_path, write_puppet(tmp_path, STRICT, {})) as server:
        prompt = server.prompt_of(
            [say("system", "S"), *HISTORIES["user after result"]], tools=TOOLS
        )
    assert re.fullmatch(
        r"\[user\]S\n\nYou may call .*\n\nQ0\[assistant\]<tool_call>\n.*\n</tool_call>"
        r"\[user\]<tool_response>\nQ1\n</tool_response>\n\nQ2",
        prompt,
        re.S,
    )


def test_calls_keep_their_results_their_digits_and_their_reasoning(build_dir, tmp_path, model):
    """This template shows one call of each message, and looks for reasoning under `thinking`."""
    (template,) = (path for path in real_templates() if path.stem == "gptoss")
    wide = 123456789012345678901234
    with Server(build_dir, tmp_path, model, "--chat-template", template) as server:
        prompt = server.prompt_of(HISTORIES["parallel"], tools=TOOLS)
        assert re.findall(r"Q[1-4]|Hm", prompt) == ["Hm", "Q1", "Q3", "Q2", "Q4"]
        for given in {"n": wide}, json.dumps({"n": wide}):
            assert str(wide) in server.prompt_of([ASK, calling(("a", given)), result("a", "b")])
