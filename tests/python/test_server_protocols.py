"""The Responses and Messages APIs, and the additions of vLLM and Ollama, with scripted replies.

The SDKs' own types check each response and event, and their own code joins the streams."""

import json
import re

import pytest
from fata_cli import Fata
from fata_server import CHAT, COMPLETIONS, MESSAGES, RESPONSES, USER, Server, named_events
from puppet import END, cue, write_puppet
from scripted_agent import AGENT_SCRIPTS, hermes, write_agent

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Now"}
CHAT_TOOLS = [{"type": "function", "function": WEATHER | {"parameters": PLACE}}]
TOOLS = {
    RESPONSES: [{"type": "function", "parameters": PLACE, "strict": False} | WEATHER],
    MESSAGES: [WEATHER | {"input_schema": PLACE}],
}
PATCH = 'line "1"\né'
SCRIPTS = {
    "two": f"<think>\nHm é\n</think>\n\nSo.\n{hermes('weather', {'city': 'Å'})}\n"
    + hermes("weather", {"city": "B"}),
    "odd": hermes("files__patch", {"input": PATCH}),
    "deep": hermes(
        "weather", {"city": 'A"\\\n\x01é', "at": [-1.5e-7, {"a": True, "b": []}], "n": 12}
    ),
    "bad": hermes("weather", {"city": "A", "n": 0}).replace("0", "@")
    + hermes("weather", {"city": "B"}),
    "count": "1, 2, 3, 4",
    "empty": "",
}
KEY = "sesame"


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory):
    folder = write_agent(tmp_path_factory.mktemp("agent"), SCRIPTS)
    with Server(build_dir, folder, folder) as served:
        yield served


@pytest.fixture
def gpt(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        yield client


@pytest.fixture
def claude(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **options) as client:
        yield client


def asking(script):
    return [{"role": "user", "content": cue(script)}]


def assert_same_prompt(server, usage, **chat):
    """`usage` counts the prompt of the request before. The prefix cache compares the tokens."""
    headers = {"Authorization": f"Bearer {KEY}"}
    again = server.json(CHAT, chat | {"max_tokens": 1}, headers=headers)["usage"]
    assert again["prompt_tokens"] == usage == again["prompt_tokens_details"]["cached_tokens"] + 1


def items_of(response):
    return [
        (item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


CALLS = [("weather", {"city": "Å"}), ("weather", {"city": "B"})]


@pytest.mark.parametrize("script", ["two", "two-bytes"])
def test_responses_have_reasoning_text_and_calls(gpt, script):
    ask = {"model": "m", "input": asking(script), "tools": TOOLS[RESPONSES]}
    whole = gpt.responses.create(**ask)
    with gpt.responses.stream(**ask) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    for response in whole, streamed:
        assert items_of(response) == [("reasoning", "Hm é"), ("message", "So."), *CALLS]
        assert {response.status, *(item.status for item in response.output)} == {"completed"}
        usage = response.usage
        assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens / 4
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for index, item in enumerate(streamed.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        deltas = [event.delta for event in own if event.type.endswith(".delta")]
        assert "".join(deltas) == text
        assert len(deltas) > 1 or script == "two"
        assert (own[0].type, own[-1].item.id) == ("response.output_item.added", item.id)


def blocks_of(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)
        for block in message.content
    ]


@pytest.mark.parametrize("script", ["two", "two-bytes"])
def test_messages_have_thinking_text_and_tool_use(claude, script):
    ask = {"model": "m", "max_tokens": 500, "messages": asking(script), "tools": TOOLS[MESSAGES]}
    whole = claude.messages.create(**ask)
    with claude.messages.stream(**ask) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        streamed = stream.get_final_message()
    assert len(pieces) > 2 or script == "two"
    del ask["max_tokens"]
    count = claude.messages.count_tokens(**ask).input_tokens
    for message in whole, streamed:
        assert (blocks_of(message), message.stop_reason) == (["Hm é", "So.", *CALLS], "tool_use")
        assert message.content[0].signature
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert streamed.usage.cache_read_input_tokens > streamed.usage.input_tokens
    assert streamed.usage.output_tokens == whole.usage.output_tokens


def test_each_api_says_why_a_reply_ended(gpt, claude):
    for script, options, expected in [
        ("count-bytes", {}, (["1, 2, 3, 4"], "end_turn", None)),
        ("count-bytes", {"max_tokens": 4}, (["1, 2"], "max_tokens", None)),
        ("count", {"stop_sequences": ["x", ", 3"]}, (["1, 2"], "stop_sequence", ", 3")),
        ("empty", {}, ([""], "end_turn", None)),
    ]:
        ask = {"model": "m", "max_tokens": 50, "messages": asking(script)} | options
        with claude.messages.stream(**ask) as stream:
            for message in stream.get_final_message(), claude.messages.create(**ask):
                assert (blocks_of(message), message.stop_reason, message.stop_sequence) == expected
    ask = {"model": "m", "input": cue("count-bytes"), "max_output_tokens": 4}
    *_, last = gpt.responses.create(**ask, stream=True)
    assert last.type == "response.incomplete"
    for cut in last.response, gpt.responses.create(**ask):
        assert (cut.output_text, cut.status, cut.output[0].status) == ("1, 2", *["incomplete"] * 2)
        assert cut.incomplete_details.reason == "max_output_tokens"


def replayed(call_ids):
    """The chat in which the script "two" got its results."""
    calls = [
        {"id": id, "function": {"name": name, "arguments": json.dumps(values)}}
        for id, (name, values) in zip(call_ids, CALLS, strict=True)
    ]
    return [
        {"role": "system", "content": "Be brief."},
        *asking("two"),
        {"role": "assistant", "content": "So.", "reasoning": "Hm é", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": "Dry"} for id in call_ids),
    ]


def test_a_response_continues_by_its_id_its_items_or_references_to_them(server, gpt):
    ask = {"model": "m", "tools": TOOLS[RESPONSES]}
    first = gpt.responses.create(**ask, input=asking("two"), instructions="Only now.")
    ids = [item.call_id for item in first.output[2:]]
    results = [{"type": "function_call_output", "call_id": id, "output": "Dry"} for id in ids]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for history in [
        {"previous_response_id": first.id, "input": results},
        {"input": asking("two") + first.output + results},
        {"input": asking("two") + references + results},
    ]:
        second = gpt.responses.create(**ask, **history, instructions="Be brief.")
        assert second.output_text == AGENT_SCRIPTS["answer"]
        count = gpt.responses.input_tokens.count(**ask, **history, instructions="Be brief.")
        assert count.input_tokens == second.usage.input_tokens
        assert_same_prompt(server, count.input_tokens, messages=replayed(ids), tools=CHAT_TOOLS)


def test_a_message_continues_with_its_blocks(server, claude):
    ask = {"model": "m", "max_tokens": 500, "tools": TOOLS[MESSAGES]}
    first = claude.messages.create(**ask, messages=asking("two"))
    ids = [block.id for block in first.content[2:]]
    dry = [{"type": "text", "text": "Dry", "cache_control": {"type": "ephemeral"}}]
    results = [{"type": "tool_result", "tool_use_id": id, "content": dry} for id in ids]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    system = [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: 1", "Be brief.")]
    second = claude.messages.create(**ask, messages=asking("two") + turns, system=system)
    assert blocks_of(second) == [AGENT_SCRIPTS["answer"]]
    count = second.usage.input_tokens + second.usage.cache_read_input_tokens
    chat = {"messages": replayed(ids), "tools": CHAT_TOOLS, "enable_thinking": False}
    assert_same_prompt(server, count, **chat)

    begun = [USER, {"role": "assistant", "content": "So" + cue("count")}]
    assert blocks_of(claude.messages.create(**ask, messages=begun)) == [SCRIPTS["count"]]


def test_the_store_is_bounded_and_keeps_clients_apart(server, gpt):
    def create(**options):
        return gpt.responses.create(model="m", input=cue("count"), **options)

    def assert_gone(id, client=gpt):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(id)
        with pytest.raises(openai.BadRequestError) as refused:
            client.responses.create(model="m", input="Hi", previous_response_id=id)
        assert refused.value.code == "previous_response_not_found"

    used, unused, deleted = create(), create(), create()
    assert gpt.responses.retrieve(used.id) == used
    assert_gone(used.id, gpt.with_options(api_key="other"))
    assert_gone(create(store=False).id)
    gpt.responses.delete(deleted.id)
    assert_gone(deleted.id)
    reference = [{"type": "item_reference", "id": used.output[0].id}]
    assert "in a stored response" in server.refusal(RESPONSES, {"input": reference})
    with pytest.raises(openai.BadRequestError, match="references exceed 64 MB"):
        gpt.responses.create(model="m", input=reference * 17000)

    bulky = json.dumps({"input": cue("empty"), "metadata": {"a": "b" * 4_000_000}}).encode()
    for _ in range(68):
        assert server.fetch(RESPONSES, bulky).status == 200
        gpt.responses.retrieve(used.id)
    assert_gone(unused.id)


def test_custom_tools_and_namespaces_keep_their_form(server, gpt):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [patch]}]
    ask = {"model": "m", "tools": [*tools, {"type": "web_search"}]}
    *events, last = gpt.responses.create(**ask, input=cue("odd"), stream=True)
    (call,) = last.response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
    assert call.input == PATCH == "".join(getattr(event, "delta", "") for event in events)
    server.wait_for_log('ignoring tools of the type "web_search"')

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    usage = gpt.responses.create(**ask, input=[USER, call, result]).usage
    input = {"input": {"type": "string", "description": grammar["definition"]}}
    schema = {"type": "object", "properties": input, "required": ["input"]}
    function = {"name": "files__patch", "arguments": {"input": PATCH}}
    messages = [USER, {"role": "assistant", "tool_calls": [{"function": function}]}]
    assert_same_prompt(
        server,
        usage.input_tokens,
        messages=[*messages, {"role": "tool", "content": "Done"}],
        tools=[{"type": "function", "function": {"name": "files__patch", "parameters": schema}}],
    )


IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:,"}},
    RESPONSES: {"type": "input_image", "image_url": "data:,"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": ""}},
}


@pytest.mark.parametrize("path", IMAGES)
def test_errors_have_the_apis_shape_and_the_words_that_agents_know(server, path):
    def chat(*contents):
        messages = [{"role": "user", "content": content} for content in contents]
        return {"input" if path == RESPONSES else "messages": messages, "stream": True}

    message = server.refusal(path, chat("a" * 5000))
    assert re.match(r"prompt is too long: 5\d+ tokens > 4095 maximum", message)
    assert "maximum context length is 4096 tokens" in message
    assert "[0].content[0].type is" in server.refusal(path, chat([IMAGES[path]]))
    assert server.fetch(path, chat([IMAGES[path]], "And now?")).status == 200


def test_a_stream_that_fails_ends_with_the_apis_error(build_dir, tmp_path):
    """Its logits are not finite."""
    from safetensors.numpy import load_file, save_file

    path = write_puppet(tmp_path, "Hi", {}) / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * float("nan")}, path)
    with Server(build_dir, tmp_path, tmp_path) as server:
        data = server.fetch(MESSAGES, {"messages": [USER], "stream": True}).data
        start, error = named_events(data)
        assert (start["type"], error["error"]["type"]) == ("message_start", "api_error")
        data = server.fetch(RESPONSES, {"input": "Hi", "stream": True}).data
        data, _, error = data.rpartition(b"data: ")
        failed = openai.types.responses.ResponseFailedEvent.model_validate(named_events(data)[-1])
        assert failed.response.error.message == json.loads(error)["error"]["message"]


def test_anthropics_header_carries_the_key(build_dir, tmp_path):
    with Server(build_dir, tmp_path, write_agent(tmp_path, {}), "--api-key", KEY) as server:
        ask = {"messages": [USER], "max_tokens": 1}
        assert server.json(MESSAGES, ask, headers={"x-api-key": KEY})["type"] == "message"
        for headers in {}, {"x-api-key": ""}, {"x-api-key": KEY + "s"}:
            error = server.json(MESSAGES, ask, 401, headers=headers)["error"]
            assert error["type"] == "authentication_error"


def test_an_unknown_key_is_logged_once(server):
    for _ in range(2):
        messages = [USER | {"novel": 1}] * 2
        assert server.fetch(CHAT, {"messages": messages, "novel": 1, "user": "me"}).status == 200
    assert re.findall(r'unknown key "(.*novel|user)"', server.log()) == [
        "messages[].novel",
        "novel",
    ]


def test_vllms_keys_for_rollouts(server):
    ask = {"prompt": cue("count-bytes"), "return_token_ids": True}
    (whole,) = server.json(COMPLETIONS, ask)["choices"]
    ids = whole["token_ids"]
    assert server.json("/detokenize", {"tokens": ids})["prompt"] == SCRIPTS["count"] + END
    assert (
        whole["prompt_token_ids"] == server.json("/tokenize", {"prompt": ask["prompt"]})["tokens"]
    )
    (cut,) = server.json(COMPLETIONS, ask | {"stop_token_ids": [ids[4]]})["choices"]
    assert (cut["text"], cut["token_ids"], cut["stop_reason"]) == ("1, 2", ids[:5], ids[4])
    (longer,) = server.json(COMPLETIONS, ask | {"min_tokens": 14})["choices"]
    assert longer["token_ids"][:10] == ids[:10]
    assert ids[-1] not in longer["token_ids"][:14]

    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    chat = {"messages": asking("count-bytes"), "return_token_ids": True}
    *events, last = server.stream(CHAT, chat | usage)
    prompt = server.json("/tokenize", {"messages": chat["messages"]})["tokens"]
    assert [event.get("prompt_token_ids") for event in events] == [prompt] + [None] * len(ids)
    assert [id for event in events for id in event["choices"][0]["token_ids"]] == ids
    assert [event["usage"]["completion_tokens"] for event in events] == [*range(1, 12), 11]
    assert {event["usage"]["prompt_tokens"] for event in [*events, last]} == {len(prompt)}


def test_vllms_keys_for_prompts_and_reasoning(server):
    begun = [USER, {"role": "assistant", "content": "Dark"}]
    assert server.prompt_of(begun, continue_final_message=True).endswith("Dark")
    assert "assistant" not in server.prompt_of([USER], add_generation_prompt=False)
    both = {"messages": begun, "continue_final_message": True, "add_generation_prompt": True}
    assert "needs add_generation_prompt" in server.refusal(CHAT, both)
    message = server.json(CHAT, {"messages": asking("two")})["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] == "Hm é"
    hidden = server.json(CHAT, {"messages": asking("two"), "include_reasoning": False})
    assert hidden["choices"][0]["message"].keys() == {"role", "content"}


EFFORT_TEMPLATE = """{% if reasoning_effort | default('low') not in ['low', 'xhigh'] %}
{{ raise_exception('bad effort') }}{% endif %}
{{ 'a' * {'': 1, 'low': 2, 'xhigh': 3}[reasoning_effort | default('')] }}
{{- 'a' * {'': 0, 'False': 10, 'True': 20}[enable_thinking | default('') | string] }}"""


def test_each_apis_effort_reaches_a_template_given_by_flag(build_dir, tmp_path):
    """The prompt's length tells what the template got."""
    (tmp_path / "given.jinja").write_text(EFFORT_TEMPLATE, "utf-8-sig", newline="\r\n")
    flags = "--chat-template", tmp_path / "given.jinja"
    with Server(build_dir, tmp_path, write_puppet(tmp_path, "Own", {}), *flags) as server:
        for path, options, length in [
            (CHAT, {}, 1),
            (CHAT, {"reasoning_effort": "low"}, 22),
            (CHAT, {"reasoning_effort": "high"}, 23),
            (CHAT, {"reasoning_effort": "none"}, 12),
            (CHAT, {"enable_thinking": False}, 11),
            (
                CHAT,
                {"reasoning_effort": "max", "chat_template_kwargs": {"enable_thinking": False}},
                13,
            ),
            (RESPONSES, {"reasoning": {"effort": "medium", "summary": "auto"}}, 22),
            (MESSAGES, {}, 11),
            (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, 23),
            ("/api/chat", {"think": "high"}, 23),
            ("/api/chat", {"think": True}, 21),
        ]:
            ask = {"input" if path == RESPONSES else "messages": [USER], "stream": False}
            reply = server.json(path, ask | options | {"cache_salt": path + str(options)})
            usage = reply.get("usage", reply)
            counts = [usage.get(k) for k in ("prompt_tokens", "input_tokens", "prompt_eval_count")]
            assert length in counts, options


def test_a_tokenizer_may_come_from_another_folder(build_dir, tmp_path):
    model, other = tmp_path / "model", tmp_path / "other"
    model.mkdir(), other.mkdir()
    write_puppet(model, "{{ messages[0].content }}", {"a": "bcd"})
    for path in list(model.glob("tokenizer*")):
        path.rename(other / path.name)
    words = "run", model, "--device=cpu", "--json", "-p", cue("a"), "--tokenizer", other
    assert Fata(build_dir).json(*words)["text"] == "bcd"
    (tmp_path / "bad.jinja").write_text("{% if %}")
    failed = Fata(build_dir)(*words, "--chat-template", tmp_path / "bad.jinja", status=1)
    assert re.search(r"bad\.jinja: .*1", failed.stderr)


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "{0}a{1}z{2}"),
        (["[SUFFIX]", "[PREFIX]"], "{0}z{1}a"),
    ],
)
def test_a_suffix_asks_for_the_middle(build_dir, tmp_path, marks, expected):
    write_puppet(tmp_path, "Chat", {}, dict.fromkeys(marks, True))
    with Server(build_dir, tmp_path, tmp_path) as server:
        ask = {"prompt": "a", "suffix": "z", "stream": False}
        ids = server.json("/tokenize", {"prompt": expected.format(*marks)})["tokens"]
        assert server.json("/api/generate", ask)["prompt_eval_count"] == len(ids) == len(marks) + 2
        reply = server.json(COMPLETIONS, ask | {"return_token_ids": True})
        assert reply["choices"][0]["prompt_token_ids"] == ids
        assert "insert" in server.json("/api/show", {})["capabilities"]


def test_ollamas_penalty_window(server):
    def text(**options):
        ask = {"prompt": cue("empty"), "raw": True, "stream": False}
        options |= {"num_predict": 12, "ignore_eos": True, "frequency_penalty": 100}
        return server.json("/api/generate", ask | {"options": options})["response"]

    assert text(repeat_last_n=0) == "" != text(repeat_last_n=64) == text()
    options = {"repeat_last_n": 8, "repeat_penalty": 1.1}
    assert "repeat_last_n" in server.refusal("/api/generate", {"prompt": "a", "options": options})


def test_anthropics_sdk_gets_no_argument_of_a_broken_call(claude):
    def inputs(script, max_tokens):
        ask = {"messages": asking(script), "tools": TOOLS[MESSAGES], "max_tokens": max_tokens}
        with claude.messages.stream(model="any", **ask) as stream:
            return [b.input for b in stream.get_final_message().content if b.type == "tool_use"]

    assert inputs("bad", 200) == [{"city": None, "n": None, "INVALID_JSON": True}, {"city": "B"}]
    script = SCRIPTS["deep"].encode()
    for length in range(script.index(b'{"city') + 1, script.index(b"12") + 2):
        (given,) = inputs("deep-bytes", length)
        assert given.pop("INVALID_JSON") and set(given.values()) <= {None}


@pytest.mark.parametrize("strict", [False, True])
def test_a_tool_may_have_bounds_beyond_64_bits(server, strict):
    """JavaScript writes the bounds of 64-bit integers in this way."""
    wide = {"type": "integer", "minimum": -9223372036854776000, "maximum": 18446744073709552000}
    parameters = PLACE | {"properties": PLACE["properties"] | {"n": wide}}
    tool = {"type": "function", "function": WEATHER | {"parameters": parameters, "strict": strict}}
    (choice,) = server.json(CHAT, {"messages": [USER], "tools": [tool]})["choices"]
    assert choice["finish_reason"] == "tool_calls"
