"""Markers and stop strings in `fata serve`: by token, and by the part of the reply."""

import json

import pytest
from fata_server import CHAT, MESSAGES, USER, Server, recite
from puppet import cue, token, write_puppet

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THINK, THINK_END, CALL, CALL_END = map(token, MARKERS)
TURN = token("<|turn|>")
TOOLS = {"tools": [{"type": "function", "function": {"name": "say"}}]}
STRICT = {
    "tools": [
        {
            "type": "function",
            "function": {"name": "say", "strict": True, "parameters": {"type": "object"}},
        }
    ]
}
AS_OBJECT = {"response_format": {"type": "json_object"}}
SAY = '\n{"name": "say", "arguments": {"text": "P.S. <think>"}}\n'
SAID = [("say", {"text": "P.S. <think>"})]
# It writes calls in Hermes's form.
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}{% endfor %}"
)


@pytest.fixture(params=[False, True], ids=["added", "special"])
def replies(request, build_dir, tmp_path):
    """The replies of a puppet that knows one script, to requests with these options."""

    def run(script, *options, template=TEMPLATE, markers=MARKERS):
        added = dict.fromkeys(markers, request.param) | {"<|turn|>": True}
        write_puppet(tmp_path, template, {"only": script}, added)
        with Server(build_dir, tmp_path, tmp_path) as server:
            return [recite(server, "only", max_tokens=300, **each) for each in options]

    return run


def test_only_its_token_ends_reasoning(replies):
    script = f"{THINK}\nIs </think> a tag?\n{THINK_END}\n\n{{}}"
    expected = ("Is </think> a tag?", "{}", [], "stop")
    assert replies(script, {}, AS_OBJECT, STRICT) == [expected] * 3
    opened = replies(script.removeprefix(THINK), {}, AS_OBJECT, template=TEMPLATE + "<think>")
    assert opened == [expected] * 2


def test_reasoning_that_a_prompt_begins_in_letters_may_end_in_letters(replies):
    template = TEMPLATE + "<think>"
    opened = replies("Hm</think>{}", {}, AS_OBJECT, template=template, markers=["</think>"])
    assert opened == [("Hm", "{}", [], "stop")] * 2


def test_only_its_token_begins_a_call(replies):
    quoted = f"Write <tool_call>{SAY}</tool_call> so."
    expected = ("", quoted, SAID, "tool_calls")
    assert replies(f"{quoted}\n{CALL}{SAY}{CALL_END}", TOOLS, STRICT) == [expected] * 2


def test_masks_let_the_markers_tokens_through(replies):
    script = f"{THINK}Hm{THINK_END}\n{CALL}{SAY}{CALL_END}"
    options = [STRICT | {"tool_choice": "required"}, TOOLS | AS_OBJECT, TOOLS]
    assert replies(script, *options) == [("Hm", "", SAID, "tool_calls")] * 3


def test_stop_strings_apply_only_to_content(replies):
    script = (
        f"{THINK}\nA P.S. is due.\n{THINK_END}\n\nYes, P{CALL}{SAY}{CALL_END}\n.S. or P.S. more"
    )
    expected = ("A P.S. is due.", "Yes, P.S. or ", SAID, "tool_calls")
    stops = [["P.S."], ["P.S.", "\n"], ["P.S.", "think", "call>"]]
    assert replies(script, *(TOOLS | {"stop": stop} for stop in stops)) == [expected] * 3


def test_stop_strings_pass_over_reasoning_whose_markers_are_spelled(replies):
    script = "<think>A P.S. is due.</think>Yes. P.S. more"
    for markers in MARKERS, []:
        stopped = replies(script, {"stop": "P.S."}, {"stop": "</think>"}, markers=markers)
        assert stopped == [("A P.S. is due.", content, [], "stop") for content in ("Yes. ", "")]


def test_a_marker_or_a_special_token_may_be_a_stop_string(replies):
    script = f"{THINK}Hm{THINK_END}So{CALL}{SAY}{CALL_END} then{TURN} more"
    stops = ["<think>", "</think>", "<tool_call>", "</tool_call>\n", "<|turn|>", "none"]
    assert replies(script, *(TOOLS | {"stop": stop} for stop in stops)) == [
        ("", "", [], "stop"),
        ("Hm", "", [], "stop"),
        ("Hm", "So", [], "stop"),
        *(("Hm", content, SAID, "tool_calls") for content in ["So", "Sothen", "Sothen more"]),
    ]


def test_what_proves_to_be_no_call_is_content_again(replies):
    (reply,) = replies(f"So {CALL}[]{CALL_END} P.S. more", TOOLS | {"stop": "P.S."})
    assert reply == ("", "So <tool_call>[]</tool_call> ", [], "stop")


def test_the_models_own_stop_strings_are_kept_in_its_reply(replies, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"stop_strings": ["."]}))
    assert replies("On. Two.", {}) == [("", "On.", [], "stop")]


def test_reasoning_ends_when_its_budget_is_spent(build_dir, tmp_path):
    thought = "On and on it goes."
    write_puppet(tmp_path, "<think>" + TEMPLATE, {"a": f"{thought}{THINK_END}{{}}"})
    chat = {"messages": [USER | {"content": cue("a-bytes")}], "max_tokens": 30}
    with Server(build_dir, tmp_path, tmp_path) as server:
        for budget in 0, 5, len(thought), 25, 29:
            expected = thought[:budget], "{}"
            for options in {}, AS_OBJECT:
                reply = server.json(CHAT, chat | options | {"thinking_token_budget": budget})
                message = reply["choices"][0]["message"]
                assert (message.get("reasoning", ""), message["content"]) == expected
            thinking = {"thinking": {"type": "enabled", "budget_tokens": budget}}
            (choice,) = server.json(CHAT, chat | thinking)["choices"]
            assert choice["message"].get("reasoning", "") == expected[0]
            blocks = server.json(MESSAGES, chat | thinking)["content"]
            assert [block[block["type"]] for block in blocks] == [text for text in expected if text]
        stopped = server.json(MESSAGES, chat | {"stop_sequences": ["no", "</think>"]})
        assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "</think>")
