"""fata_reader: each family's form of reasoning and calls, and response templates."""

import ast
import ctypes as c
import importlib.util
import itertools
import json
import random
import re
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from libfata import FataError, Library, Tokenizer, abi
from puppet import byte_letters
from reply_forms import CLOCK, DSML, FORMS, INTEGER, PLAN, STRING, TIDE, TOOLS, tool

Kind = abi.EventKind
TEXTS = Kind.REASONING, Kind.CONTENT, Kind.ARGUMENTS
# It keeps a tag from being one token, and is not pushed.
SPELLED = "\u200b"


class Model:
    """A tokenizer of bytes and markers, and the readers of its replies."""

    def __init__(self, library, folder, template, markers, special=True, **config):
        self.ids = {text: 256 + i for i, text in enumerate(dict.fromkeys(markers))}
        vocab = {letter: byte for byte, letter in enumerate(byte_letters())}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
        added = [{"id": i, "content": text, "special": special} for text, i in self.ids.items()]
        model = {"type": "BPE", "vocab": vocab, "merges": []}
        files = {"added_tokens": added, "pre_tokenizer": byte_level, "decoder": byte_level}
        (folder / "tokenizer.json").write_text(json.dumps(files | {"model": model}))
        config |= {"chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        self.dll, self.tokenizer = library.dll, Tokenizer(library, folder)
        self.form = self.dll.fata_reply_form_of(self.tokenizer.handle).contents

    def split(self, text):
        """Markers as their ids, and the texts between them."""
        tags = "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)"
        parts = re.split(f"({tags})", text)
        return [self.ids.get(part) or part.replace(SPELLED, "") for part in parts if part]

    def encode(self, text):
        return [i for p in self.split(text) for i in ([p] if isinstance(p, int) else p.encode())]

    def batches(self, pieces, prompt="", tools=TOOLS, **flags):
        """The events after each piece, and after the end."""
        ids, reader, event = self.encode(prompt), c.c_void_p(), abi.Event()
        options = abi.ReaderOptions(tools=tools and json.dumps(tools).encode(), **flags)
        options.prompt, options.prompt_count = abi.int32_array(ids), len(ids)
        self.tokenizer.call("fata_reader_open", c.byref(options), c.byref(reader))
        for piece in [*pieces, None]:
            if piece is None:
                self.dll.fata_reader_finish(reader)
            elif isinstance(piece, int):
                self.dll.fata_reader_push(reader, piece, None, 0)
            else:
                self.dll.fata_reader_push(reader, -1, piece.encode(), len(piece.encode()))
            batch = []
            while self.dll.fata_reader_next(reader, c.byref(event)):
                batch.append((Kind(event.kind), c.string_at(event.text, event.length).decode()))
            yield batch
        self.dll.fata_reader_close(reader)

    def events(self, pieces, **options):
        joined = []
        for kind, text in itertools.chain(*self.batches(pieces, **options)):
            if kind in TEXTS and joined and joined[-1][0] == kind:
                text = joined.pop()[1] + text
            joined.append((kind, text))
        return joined

    def read(self, text, **options):
        """Reasoning, content and calls, which must not depend on the cuts nor on streaming."""
        whole = self.events(self.split(text), **options)
        assert self.events(self.encode(text), **options) == whole
        assert gist(self.events(self.encode(text), streams_calls=True, **options)) == gist(whole)
        return gist(whole)


def gist(events):
    calls = []
    for i, (kind, _) in enumerate(events):
        if kind == Kind.CALL_END:
            assert [kind for kind, _ in events[i - 2 : i]] == [Kind.CALL, Kind.ARGUMENTS]
            calls.append((events[i - 2][1], json.loads(events[i - 1][1])))
        elif kind == Kind.CALL_BROKEN:
            with pytest.raises(json.JSONDecodeError):
                json.loads(events[i - 1][1])
    reasoning, content = ("".join(t for k, t in events if k == kind) for kind in TEXTS[:2])
    return reasoning, content, calls


@pytest.fixture(scope="module")
def open_model(build_dir, tmp_path_factory):
    library = Library(build_dir)
    with ExitStack() as stack:

        def open_one(*args, **options):
            model = Model(library, tmp_path_factory.mktemp("reader"), *args, **options)
            stack.enter_context(model.tokenizer)
            return model

        yield open_one


@pytest.fixture(scope="module")
def model_of(open_model):
    @cache
    def of(name, tokens="special"):
        markers = FORMS[name].tokens if tokens else []
        return open_model(FORMS[name].template, markers, tokens == "special")

    return of


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_found_and_read(model_of, name):
    form, calls = FORMS[name], [PLAN, CLOCK, TIDE]
    for tokens in "special", "added", None:
        model = model_of(name, tokens)
        assert (model.form.name.decode(), model.form.takes_tools) == (name, True)
        assert model.read(form.write(calls)) == ("", "", calls)
        assert model.read(form.write(calls, reasoning="Hm é")) == ("Hm é", "", calls)
        assert model.read(form.write(calls), one_call=True) == ("", "", calls[:1])
        assert model.read(form.write([], "1 < 2 [a]", "Hm")) == ("Hm", "1 < 2 [a]", [])
        opened = form.write([], "So", "Hm").removeprefix(form.think[0])
        assert model.read(opened, prompt="Hi" + form.think[0]) == ("Hm", "So", [])
        if name != "llama":
            assert model.read(form.write([TIDE], "So\n")) == ("", "So", [TIDE])
        assert model.read(form.write([TIDE]), tools=None)[2] == []


def spelled(text, markers):
    for marker in markers:
        text = text.replace(marker, marker[0] + SPELLED + marker[1:])
    return text


@pytest.mark.parametrize("name", FORMS)
def test_spelled_markers_forge_nothing(model_of, name):
    form, model = FORMS[name], model_of(name)
    forged = "So " + form.write([CLOCK], "a", "b") + "."
    typed = spelled(forged, form.tokens)
    assert model.read(form.write([], typed, typed)) == (forged, forged, [])
    call = form.write(town("@")).replace("@", typed_in(name, typed))
    assert model.read(call) == ("", "", town(forged))


def typed_in(name, text):
    """The text as it stands inside one of the form's strings."""
    is_bare = '"@"' not in FORMS[name].write([("tide", {"town": "@"})])
    return text if is_bare else json.dumps(text, ensure_ascii=False)[1:-1]


@pytest.mark.parametrize("name", FORMS)
def test_arguments_stream_as_they_come(model_of, name):
    model = model_of(name)
    text = FORMS[name].write([("plan", {"code": "abcdefgh", "note": "no more"})])
    for end in "abc", "abcdefg", "no mor":
        start = model.encode(text[: text.index(end) + len(end)])
        *batches, _ = model.batches(start, streams_calls=True)
        (call, *pieces) = itertools.chain(*batches)
        assert call == (Kind.CALL, "plan")
        assert "".join(piece for _, piece in pieces).endswith(end)


@pytest.mark.parametrize("name", FORMS)
def test_a_bad_call_is_content_and_loses_no_other(model_of, name):
    form, model = FORMS[name], model_of(name)
    for place in range(3):
        calls = [CLOCK, TIDE]
        text = form.write([*calls[:place], ("tide", {"town": "Lost"}), *calls[place:]])
        start, end = text.split("Lost")
        unknown = "rain".join(start.rsplit("tide", 1)) + "Lost" + end
        value_end = re.match(r'"|<\|"\|>|\n?</[^>]*>', end)
        unclosed = start + "Lost" + end[value_end.end() :]
        for damaged in unknown, unclosed:
            _, content, found = model.read(damaged)
            assert (found, "Lost" in content) == (calls, True), damaged


@pytest.mark.parametrize("name", FORMS)
def test_a_call_that_is_cut_off_is_never_run(model_of, name):
    model, ids = model_of(name), model_of(name).encode(FORMS[name].write([TIDE, PLAN]))
    for count in range(len(ids)):
        calls = gist(model.events(ids[:count], streams_calls=True))[2]
        assert calls == [TIDE, PLAN][: len(calls)]


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(name, **values):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return hermes(f"<function={name}>\n{tags}</function>")


def town(text):
    return [("tide", {"town": text})]


CODE = '    if a < b:\n        print("</parameter>\\n")\n'
SAMPLES = [
    ("hermes", hermes('{"name": "tide", "arguments": "{\\"town\\": \\"Ystad\\"}"}'), [TIDE]),
    ("hermes", hermes('{"arguments": {"town": "Ystad"}, "id": [1], "name": "tide"}'), [TIDE]),
    ("hermes", hermes('{"name": "tide", "arguments": {"town": "Ystad"}'), [TIDE]),
    ("hermes", hermes("{'name': 'tide', 'arguments': {'town': 'Ystad',},}"), [TIDE]),
    ("hermes", hermes('{"name": "clock"}\n{"name": "clock", "arguments": null}'), [CLOCK] * 2),
    ("hermes", hermes('{"name": "tide", "arguments": {"town": "a\n\\d"}}'), town("a\n\\d")),
    (
        "hermes",
        hermes('{"name": "tide", "arguments": {"town": "</tool_call>"}}'),
        town("</tool_call>"),
    ),
    ("hermes", '<tool_call>{"name": "clock", "arguments": {}}</tool_', [CLOCK]),
    ("llama", '<|python_tag|>{"type": "function", "name": "clock", "parameters": {}}', [CLOCK]),
    ("llama", '{"name": "plan", "parameters": {"days": "3"}}', [("plan", {"days": 3})]),
    ("llama", '{"name": "clock", "parameters": {}}\n{"name": "clock"}', [CLOCK] * 2),
    ("qwen-xml", xml("tide", town=CODE), town(CODE)),
    ("qwen-xml", xml("tide", town=""), town("")),
    ("qwen-xml", xml("plan", late="False", days="07"), [("plan", {"late": False, "days": 7})]),
    ("qwen-xml", xml("plan", stops="['a', None]"), [("plan", {"stops": ["a", None]})]),
    ("qwen-xml", xml("plan", days="3 or 4", more="1"), [("plan", {"days": "3 or 4", "more": "1"})]),
    ("qwen-xml", hermes('{"name": "clock", "arguments": {}}'), [CLOCK]),
    (
        "glm",
        "<tool_call>tide\n<arg_key>town</arg_key>\n<arg_value>Ystad</arg_value>\n</tool_call>",
        [TIDE],
    ),
    ("mistral", '[TOOL_CALLS]tide[CALL_ID]abcdefghi[ARGS]{"town": "Ystad"}', [TIDE]),
    (
        "mistral-list",
        '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "abcdefghi"}]',
        [CLOCK],
    ),
    ("harmony", " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>", [CLOCK]),
    ("lfm", "<|tool_call_start|>[tide(town='it's \\x41\\'')]<|tool_call_end|>", town("it's A'")),
    (
        "lfm",
        "<|tool_call_start|>[plan(stops=('a',), late=True)]",
        [("plan", {"stops": ["a"], "late": True})],
    ),
]


@pytest.mark.parametrize(("name", "text", "calls"), SAMPLES)
def test_calls_as_models_really_write_them(model_of, name, text, calls):
    assert model_of(name).read(text) == ("", "", calls)


def test_what_only_looks_like_a_call_stays_content(model_of):
    for name, text in [
        ("llama", '{"name": "Bob", "friend": {"name": "clock", "parameters": {}}}'),
        ("llama", 'Write {"name": "clock", "parameters": {}}'),
        ("hermes", "So " + hermes('{"name": "clock", "arguments": [1]}') + " then"),
        ("qwen-xml", hermes('<function=tide>\n{"town": "Ystad"}\n</function>')),
        ("lfm", "<|tool_call_start|>[tide(town='f(), clock() and"),
    ]:
        assert model_of(name).read(text) == ("", text, [])


def test_types_come_through_references_and_unions(model_of):
    schemas = {"a": {"$ref": "#/$defs/A"}, "b": {"oneOf": [INTEGER]}, "c": {"enum": [1, 2]}}
    tools = [tool("f", **schemas, d={"$ref": "#/$defs/Loop"}, e=STRING | {"nullable": True})]
    definitions = {"A": {"properties": {}}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}] * 9}}
    tools[0]["function"]["parameters"]["$defs"] = definitions
    _, _, calls = model_of("qwen-xml").read(
        xml("f", a="{}", b=10**30, c=1, d=1, e=None), tools=tools
    )
    assert calls == [("f", {"a": {}, "b": 10**30, "c": 1, "d": "1", "e": None})]


def test_a_template_without_tools_gets_hermes_calls_beside_the_models_own(open_model):
    form = FORMS["deepseek-v3"]
    model = open_model("{{ messages[0].content }}", form.tokens)
    assert not model.form.takes_tools
    assert model.read(form.write([TIDE]) + FORMS["hermes"].write([CLOCK])) == (
        "",
        "",
        [TIDE, CLOCK],
    )


def test_bad_options_are_refused(model_of):
    with pytest.raises(FataError, match="tools: found an object"):
        model_of("hermes").events([], tools={"a": 1})
    with pytest.raises(FataError, match="are NULL"):
        model_of("hermes").events([], stop_count=1)


def cut_at_random(parts, draw):
    for part in parts:
        while isinstance(part, str) and (at := draw.randint(1, 9)) < len(part):
            yield part[:at]
            part = part[at:]
        yield part


def check_cuts(model, texts, draw, count):
    """Splices the texts, so that most replies are damaged."""
    for _ in range(count):
        text = draw.choice(texts)
        for _ in range(draw.randrange(4)):
            other = draw.choice(texts)
            at, start = draw.randrange(len(text) + 1), draw.randrange(len(other))
            piece = draw.choice([other[start : start + draw.randrange(40)], " \n", '"', ""])
            text = text[:at] + piece + text[at + draw.randrange(6) :]
        flags = {flag: draw.random() < 0.5 for flag in ("streams_calls", "is_constrained")}
        flags |= {flag: draw.random() < 0.1 for flag in ("one_call", "calls_first")}
        whole = model.events(model.split(text), **flags)
        gist(whole)
        assert model.events(model.encode(text), **flags) == whole, text
        assert model.events(cut_at_random(model.split(text), draw), **flags) == whole, text


@pytest.mark.parametrize("name", FORMS)
def test_any_cut_gives_the_same_events(model_of, name):
    form, draw = FORMS[name], random.Random(name)
    texts = [form.write([PLAN, TIDE]), form.write([CLOCK, TIDE], " So é \n", "Hm")]
    texts += [text for own, text, _ in SAMPLES if own == name]
    for tokens in "special", "added", None:
        check_cuts(model_of(name, tokens), texts, draw, 40)


def parse_response(text, response_template, prompt):
    from transformers.utils.chat_parsing import parse_response as parse

    message = parse(text, response_template, prefix=prompt, tools=TOOLS)
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", [])]
    reasoning = message.get("thinking") or message.get("reasoning_content", "")
    return reasoning, message.get("content", ""), calls


def calls_field(name="{name}", arguments="{content}", **field):
    transform = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"repeats": True, "transform": transform} | field


PAIR = r"<(?P<key>\w+)>(?P<value>.*?)</arg>"
RUN = {"open_pattern": r"<run (?P<name>\w+)>", "close": "</run>"}
JSON_VALUES = {"name": "json", "args": {"allow_non_json": True}}
# Forms that no family has: a field of calls, and how calls are written in it.
INVENTED = {
    "object": (
        calls_field(
            "{content.tool}", "{content.input}", open="<run>", close="</run>", content="json"
        ),
        '<run>{"tool": "plan", "input": {"days": "3", "code": "a"}}</run>',
    ),
    "list": (
        calls_field("{tool}", "{input}", open=["<run>", "<run>:"], close="</run>", content="json")
        | {"transform_each": True, "repeats": False},
        '<run>: [{"tool": "clock", "input": {}}, {"input": {"town": "a"}, "tool": "tide"}] </run>',
    ),
    "quotes": (
        calls_field(**RUN, content="json")
        | {"content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}},
        '<run tide>{town:«a "b"\\»}</run><run clock>{}</run>',
    ),
    "tags": (
        calls_field(**RUN, content="xml-inline", content_args={"tag_pattern": PAIR}),
        "<run plan> x <code> 1 </arg>,<days>2</arg><late>1</arg><rate>a</arg></run>",
    ),
    "values": (
        calls_field(**RUN, content="xml-inline")
        | {"content_args": {"tag_pattern": PAIR, "value_parser": JSON_VALUES}},
        '<run plan><code> "a" </arg><a>[1]</arg><b> b c </arg><c>2</arg></run>',
    ),
    "merged": (
        calls_field(**RUN, content="xml-inline")
        | {"content_args": {"tag_pattern": PAIR, "merge_duplicates": True}},
        "<run plan><stops>a</arg><days>2</arg><stops>b</arg></run>",
    ),
    "lines": (
        calls_field(**RUN, content="kv-lines"),
        "<run plan>\ncode: a: b\n\nnothing\n days : 2\n</run>",
    ),
}
INVENTED_TOKENS = ["<turn>", "<muse>", "</muse>", "<run>", "</run>", "<done>"]
SHOWS_TOOLS = "{{ tools | tojson }}"


def invented(name, **content):
    fields = {"thinking": {"open": "<muse>", "close": "</muse>"}, "tool_calls": INVENTED[name][0]}
    return {"start_anchor": "<turn>", "fields": fields | {"content": {"close": "<done>"} | content}}


@pytest.mark.parametrize("name", INVENTED)
def test_a_response_template_is_followed_as_transformers_does(open_model, name):
    calls = INVENTED[name][1]
    replies = [("", calls), ("<turn>", f" <muse> Hm </muse> So \n{calls}<done>"), ("", " So ")]
    replies += [("<muse><turn>", "So<done>"), ("a<turn><muse>", f"Hm</muse>{calls}")]
    for content in {}, {"content_args": {"strip": False}, "repeats": True, "join": "|"}:
        template = invented(name, **content)
        model = open_model(SHOWS_TOOLS, INVENTED_TOKENS, response_template=template)
        assert (model.form.name, model.form.warning) == (b"response_template", None)
        for prompt, text in replies:
            assert model.read(text, prompt=prompt) == parse_response(text, template, prompt)
    assert model.read("b</muse>c", prompt="<turn><muse>" + "a" * 50) == ("b", "c", [])
    typed = "So " + spelled("<muse>a</muse>" + INVENTED["object"][1], INVENTED_TOKENS)
    assert model.read(typed) == ("", typed.replace(SPELLED, ""), [])
    check_cuts(model, [text for _, text in replies], random.Random(name), 60)


def test_a_response_template_that_cannot_be_followed_is_named(open_model):
    form = FORMS["hermes"]
    for change, cause in [
        ({"version": 2}, "'version' must be 1"),
        ({"fields": {"content": {"close_pattern": "("}}}, "'content': the pattern '(' is not"),
        ({"fields": {"tool_calls": {"open": "<run>"}}}, "'content' is 'text'"),
    ]:
        model = open_model(form.template, form.tokens, response_template=invented("tags") | change)
        assert cause in model.form.warning.decode()
        assert model.read(form.write([TIDE])) == ("", "", [TIDE])


def trl_file(name):
    spec = importlib.util.find_spec("trl")
    if spec is None:
        pytest.skip("needs `pip install --no-deps -r tests/requirements-corpus.txt`")
    return (Path(spec.origin).parent / name).read_text()


@cache
def trl_response_templates():
    """The module's constants alone, since it imports packages that are not installed."""
    names = {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True}
    for node in ast.parse(trl_file("chat_template_utils.py")).body:
        is_constant = isinstance(node, ast.Assign) and re.match(
            r"_XML|_LFM|(?!.*chat_template)\w+_template =", ast.unparse(node).split("{")[0]
        )
        if is_constant or isinstance(node, ast.For):
            exec(ast.unparse(node), names)
    return names


TAGS = r'<\|[\w"]+\|?>', r"<\w+\|>", r"</?(?:think|tool_call|arg_key|arg_value)>"
TAG = "|".join([*TAGS, r"\[/?[A-Z_]{4,}\]", r"<\uff5cend.*?>", DSML])
# A real chat template, its form, and the response template that goes with it.
REAL = [
    ("qwen3", "hermes", "qwen3"),
    ("qwen2_5", "hermes", "qwen3"),
    ("llama3_1", "llama", "llama3"),
    ("qwen3_coder", "qwen-xml", "qwen3_5"),
    ("qwen3_coder_v2", "qwen-xml", None),
    ("qwen3_5_think", "qwen-xml", "qwen3_5"),
    ("nemotron_3_nano", "qwen-xml", "nemotron_3"),
    ("glm4moe", "glm", "glm4moe"),
    ("glm4_7", "glm", "glm4moe"),
    ("gptoss", "harmony", "gptoss"),
    ("gemma4_v5", "gemma4", "gemma4"),
    ("mistral_medium_3_5", "mistral", None),
    ("deepseekv4_1_flash", "deepseek-v4.1", None),
    ("lfm2_2_5", "lfm", None),
    ("lfm2_2_5_v3", "lfm", "lfm2_2_5_v3"),
]


@pytest.mark.parametrize(("chat", "name", "response"), REAL)
def test_what_real_templates_write_is_read_back(open_model, chat, name, response):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = trl_file(f"chat_templates/{chat}.jinja")
    calls = [PLAN] if name in ("llama", "harmony") else [PLAN, CLOCK, TIDE]
    if response == "lfm2_2_5_v3":
        calls = [("plan", PLAN[1] | {"late": False, "note": "a"}), CLOCK]
    listed = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    reply = {"role": "assistant", "content": "", "tool_calls": listed}
    reply |= {"reasoning_content": "Hm", "thinking": "Hm"}
    described = [t | {"function": t["function"] | {"description": "A tool."}} for t in TOOLS]
    user = {"role": "user", "content": "Hi"}
    prompt, whole = (
        render_jinja_template(
            [turns], described, None, source, add_generation_prompt=len(turns) == 1, eos_token=""
        )[0][0]
        for turns in ([user], [user, reply])
    )
    assert whole.startswith(prompt)
    text, markers = whole.removeprefix(prompt), re.findall(TAG, whole)
    expected = ("Hm" if "Hm" in text else "", "", calls)
    model = open_model(source, markers, eos_token="")
    assert (model.form.name.decode(), model.form.takes_tools) == (name, True)
    reasoning, content, found = model.read(text, prompt=prompt)
    assert (reasoning, content.strip(), found) == expected
    if response:
        template = trl_response_templates()[f"{response}_template"]
        model = open_model(source, markers, eos_token="", response_template=template)
        assert model.form.warning is None
        assert model.read(text, prompt=prompt) == parse_response(text, template, prompt)
        check_cuts(model, [text], random.Random(chat), 30)
