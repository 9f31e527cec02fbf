"""Chat templates, byte for byte against transformers and the jinja2 that it sets up."""

import importlib.util
import json
import os
import random
import re
import subprocess
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import pytest
from hub_models import SMOLLM2, TOKENIZER_FILES, download
from template_cases import CHATS, TOOLS, VARIABLES, Json, random_expression, random_layout, say
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

OK, INVALID, UNSUPPORTED = 0, 1, 2
HELLO = {"messages": [say("user", "Hello")]}
# Set FATA_TEMPLATE_SEED to try other random cases.
SEED = int(os.environ.get("FATA_TEMPLATE_SEED", "1"))

Reply = tuple[int, Any]
Render = Callable[[list[Json]], list[Reply]]


@pytest.fixture(scope="module")
def render(build_dir: Path) -> Render:
    def run(requests: list[Json]) -> list[Reply]:
        lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
        done = subprocess.run(
            [build_dir / "template_tool"],
            input=lines,
            stdout=subprocess.PIPE,
            check=True,
            timeout=120,
        )
        replies = [json.loads(line) for line in done.stdout.splitlines()]
        return [(reply["status"], reply["text"]) for reply in replies]

    return run


def outcome(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    try:
        return function(*args, **keywords)
    except Exception as error:
        return error


def jinja(template: str, variables: Json) -> Any:
    # A copy, because jinja2's indent filter appends to a list before rejecting it.
    return render_jinja_template([[]], chat_template=template, **deepcopy(variables))[0][0]


def assert_same(reply: Reply, expected: Any, label: str) -> None:
    if not isinstance(expected, Exception):
        assert reply == (OK, expected), label
        return
    assert reply[0] == INVALID, f"{label}: expected {expected!r}, found {reply}"
    if type(expected).__name__ == "TemplateError":
        assert reply[1].endswith(str(expected)), label


def check_templates(
    render: Render, templates: list[str], variables: Json, refusals: int = 0
) -> None:
    replies = render([{"template": t, "variables": variables} for t in templates])
    refused = []
    for template, reply in zip(templates, replies, strict=True):
        if reply[0] == UNSUPPORTED:
            refused.append((template, reply[1]))
        else:
            assert_same(reply, outcome(jinja, template, variables), template)
    assert len(refused) <= refusals, refused


def check_folder(
    render: Render, folder: Path, chats: dict[str, Json], tokenizer: Any = None, **more: Any
) -> list[Reply]:
    if tokenizer is None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
    replies = render([{"folder": str(folder), "variables": chat} for chat in chats.values()])
    for (name, chat), reply in zip(chats.items(), replies, strict=True):
        keywords = {key: value for key, value in chat.items() if key != "messages"}
        expected = outcome(
            tokenizer.apply_chat_template, chat["messages"], tokenize=False, **keywords, **more
        )
        assert_same(reply, expected, name)
    return replies


def make_model(folder: Path, config: Json, files: dict[str, str] | None = None) -> Path:
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **config}
    for name, text in {"tokenizer_config.json": json.dumps(config), **(files or {})}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def corpus() -> list[Any]:
    spec = importlib.util.find_spec("trl")
    if spec is None or spec.origin is None:
        reason = "needs `pip install --no-deps -r tests/requirements-corpus.txt`"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    return [pytest.param(p, id=p.stem) for p in sorted(Path(spec.origin).parent.rglob("*.jinja"))]


@pytest.fixture(scope="module")
def blank_model(tmp_path_factory: pytest.TempPathFactory) -> tuple[Path, Any]:
    folder = make_model(tmp_path_factory.mktemp("model"), {"bos_token": "<s>", "eos_token": "</s>"})
    return folder, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("path", corpus())
def test_corpus(render: Render, blank_model: tuple[Path, Any], path: Path) -> None:
    folder, tokenizer = blank_model
    (folder / "chat_template.jinja").write_bytes(path.read_bytes())
    replies = check_folder(render, folder, CHATS, tokenizer, chat_template=path.read_text("utf-8"))
    assert any(status == OK for status, _ in replies)


def test_smollm2(render: Render) -> None:
    folder = download(SMOLLM2, TOKENIZER_FILES)
    assert check_folder(render, Path(folder), CHATS)[0][0] == OK


TOKENS = (
    "{{ bos_token }}|{{ eos_token }}|{{ pad_token is defined }}|{{ unk_token }}|{{ image_token }}"
    "|{{ add_bos_token }}|{{ tools }}|{{ documents }}|{{ add_generation_prompt }}"
)
NAMED = [{"name": name, "template": name} for name in ["rag", "tool_use", "default"]]
TOKEN_MAP = {"special_tokens_map.json": '{"bos_token": {"content": "<m>"}, "unk_token": "<u>"}'}
LAYOUTS: dict[str, tuple[Json, dict[str, str]]] = {
    "file before config": ({"chat_template": NAMED}, {"chat_template.jinja": "file"}),
    "empty file": ({"chat_template": "config"}, {"chat_template.jinja": ""}),
    "crlf in file": (
        {},
        {"chat_template.jinja": " {% if 1 %}\r\na\r{{ 'b\r\n' }}{% endif %}c\r\n"},
    ),
    "crlf in config": ({"chat_template": "\ufeffa\r\n  {% if 1 %}\r\nb{% endif %}\r\n\r\n"}, {}),
    "named list": ({"chat_template": NAMED}, {}),
    "named object": ({"chat_template": {"default": "a", "tool_use": "b"}}, {}),
    "no default": ({"chat_template": NAMED[:2]}, {}),
    "faulty tool_use": ({"chat_template": {"default": "a", "tool_use": "{% if %}"}}, {}),
    "named files": (
        {},
        {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"},
    ),
    "named default": (
        {},
        {"chat_template.jinja": "a", "additional_chat_templates/default.jinja": "b"},
    ),
    "config before a processor's": (
        {"chat_template": "a"},
        {"chat_template.json": '{"chat_template": "b"}'},
    ),
    "gemma tokens": ({"chat_template": TOKENS, "tokenizer_class": "GemmaTokenizer"}, {}),
    "the family's tokens": (
        {"chat_template": TOKENS, "tokenizer_class": "LlamaTokenizer"},
        {"config.json": '{"model_type": "qwen2"}'},
    ),
    "own roles": (
        {"chat_template": TOKENS, "model_specific_special_tokens": {"image_token": "<i>"}},
        {},
    ),
    "own roles in the map": (
        {"chat_template": TOKENS},
        {"special_tokens_map.json": '{"image_token": "<i>"}'},
    ),
    "token objects": (
        {
            "chat_template": TOKENS,
            "bos_token": {"__type": "AddedToken", "content": "<s>"},
            "eos_token": '"\n',
            "pad_token": None,
            "add_bos_token": False,
            "extra_special_tokens": {"image_token": "<i>"},
        },
        {},
    ),
    "token map": ({"chat_template": TOKENS, "bos_token": "<s>", "image_token": "<i>"}, TOKEN_MAP),
    "stale token map": ({"chat_template": TOKENS, "added_tokens_decoder": {}}, TOKEN_MAP),
    "gpt2 tokens": ({"chat_template": TOKENS, "tokenizer_class": "GPT2Tokenizer"}, {}),
    "llama tokens": ({"chat_template": TOKENS, "tokenizer_class": "LlamaTokenizerFast"}, {}),
    "qwen2 tokens": (
        {"chat_template": TOKENS, "tokenizer_class": "Qwen2Tokenizer", "unk_token": None},
        {},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_model_files(render: Render, tmp_path: Path, layout: str) -> None:
    chats: dict[str, Json] = {
        "plain": HELLO,
        "tools": {**HELLO, "tools": TOOLS},
        "empty tools": {**HELLO, "tools": []},
        "own token": {**HELLO, "bos_token": "<mine>", "tools": None},
        "no messages": {"messages": []},
    }
    check_folder(render, make_model(tmp_path, *LAYOUTS[layout]), chats)


def test_the_template_of_a_processor(render: Render, tmp_path: Path) -> None:
    files = {"chat_template.json": json.dumps({"chat_template": TOKENS})}
    folder = make_model(tmp_path, {"bos_token": "<s>"}, files)
    assert check_folder(render, folder, {"plain": HELLO}, chat_template=TOKENS)[0][0] == OK


def test_no_template(render: Render, tmp_path: Path) -> None:
    request = {"folder": str(tmp_path), "variables": HELLO}
    assert render([request]) == [(OK, None)]
    make_model(tmp_path, {"chat_template": None})
    assert render([request]) == [(OK, None)]


@pytest.mark.parametrize(
    ("template", "variables", "status", "message"),
    [
        (7, HELLO, INVALID, "tokenizer_config.json: chat_template: expected a string"),
        ([{"name": "default"}], HELLO, INVALID, "a name and a template"),
        ("\n{% if", HELLO, INVALID, "chat_template: line 2, column 1: the tag has no closing"),
        ("", {"messages": ["Hello"]}, INVALID, "'messages' must be a list of objects"),
        ("", {**HELLO, "tools": "x"}, INVALID, "'tools' must be a list of objects"),
        ("", {**HELLO, "n": 2**64}, UNSUPPORTED, "integers past 64 bits"),
    ],
)
def test_bad_chat(
    render: Render, tmp_path: Path, template: Any, variables: Json, status: int, message: str
) -> None:
    make_model(tmp_path, {"chat_template": template})
    [reply] = render([{"folder": str(tmp_path), "variables": variables}])
    assert reply[0] == status and message in reply[1]


STATEMENTS = [
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}",
    "{% for i in [1, 2] %}{{ y }}{% if i %}{% set y = i %}{% endif %}{{ y }}{% endfor %}{{ y }}",
    "{% for i in 'abcd' if i != 'b' %}{{ [loop.index, loop.index0, loop.revindex, "
    "loop.revindex0, loop.first, loop.last, loop.length, loop.previtem, loop.nextitem, "
    "loop.cycle(1, 2)] }}{% endfor %}",
    "{% set n = namespace(go=1) %}{% for i in range(5) if n.go %}{{ i }}{% set n.go = i < 2 %}"
    "{% endfor %}{{ n }}",
    "{% for a in [1, 2] %}{% for b in [3, 4] if loop.first %}{{ loop.index }}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 5 %}{% break %}{% endif %}"
    "{{ i }}{% endfor %}",
    "{% for i in [] %}a{% else %}b{% endfor %}{% for i in [1] %}{% break %}{% else %}c{% endfor %}",
    "{% for a, (b, c) in [[1, 'xy']] %}{{ c, b, a }}{% endfor %}{% set p, q = 1, 2 %}{{ q }}",
    "{% for a, b in [[1]] %}{% endfor %}",
    "{% for a in none %}{% endfor %}",
    "{% for a in missing %}a{% endfor %}",
    "{% set t | trim | upper %} a{% set u = 1 %} {% endset %}{{ t }}{{ u }}",
    "{% filter replace('a', 'b') | upper %}aa{% endfilter %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% endwith %}{{ a, b }}",
    "{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(b=2) }}",
    "{% macro m(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ m(1, 2, 3, 4, 5, 6, z=7) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(40) | length }}",
    "{% macro m() %}{{ x }}{{ i }}{% endmacro %}{% set x = 1 %}{% for i in [2] %}{{ m() }}"
    "{% endfor %}",
    "{% for i in [1] %}{{ given }}{% endfor %}{% set given = 2 %}{{ given }}",
    "{% for i in [1] %}{{ given }}{% endfor %}{% set given = given ~ 2 %}{{ given }}",
    "{% for i in [1] %}{{ given }}{% endfor %}{% if 1 %}{% set given = 2 %}{% endif %}",
    "{% set g = [1, 2, 3] | select %}{{ g | first, g | list, g | list, 1 if g }}",
    "{{ [1] | select | length }}",
    "{% set a = 'x' + 'y' %}{% set b = a + '1' %}{{ a + '2', b, a, b + b }}",
    "{% set a = [1] + [2] %}{% set b = a + [3] %}{{ a + [4], b, a }}",
    "{% set n = namespace(_a=1) %}{{ n._a }}|{{ {'_a': 2}._a }}|{{ {'items': 3}['items'] }}",
    "{% set d = {} %}{% set d.a = 1 %}",
    "{{ [].append(1) }}",
    "{{ missing.a }}",
    "{{ '<' + '<' | safe }}{{ '<' ~ '<' | safe }}",
    r"""{{ 'a\n\t\x41\u00e9\U0001F600\101\q\'' "b" '}}' }}{{ {'a': {'b': 1}} }}""",
    "{{ 1_000, 0x1F, 0b11, 0o17, 1e3, 1.5E-7, 5e-324, 1e22, 1e999, [[1, 2]].0.1, (), (1,) }}",
    "{{ 2 ** 3 ** 2, -2 ** 2, 1 + 2 * 3, 2 * 3 ~ 4, not 1 == 2, -1 | abs, 1 < 2 < 2, 1 // 0.1 }}",
    "{{ strftime_now('%Y-%m-%d, %-d %B %y %a%z%Z 100%%') }}",
    "{% if false %}{{ 1 | nonesuch }}{% endif %}",
    "{{ '12'.isdigit(), '1a'.isdigit(), ''.isdigit() }}",
    "{{ dict({'a': 1}, b=2, **{'a': 3}), range(*[1, 3]) }}",
    "{{ dict(a=1, **{'a': 2}) }}",
    "{% break %}",
    "{{ raise_exception('No ' ~ 1) }}",
]


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_statements(render: Render) -> None:
    check_templates(render, STATEMENTS, {"given": "g"})


def test_random_expressions(render: Render) -> None:
    rng = random.Random(SEED)
    templates = ["{{ [" + random_expression(rng, "any", 3) + "] }}" for _ in range(2500)]
    check_templates(render, templates, VARIABLES, refusals=25)


def test_random_white_space(render: Render) -> None:
    rng = random.Random(SEED)
    check_templates(render, [random_layout(rng, 2) for _ in range(500)], {})


def test_unicode(render: Render) -> None:
    # Blocks that every Unicode version since 13 agrees on.
    blocks = [(1, 0x590), (0x1E00, 0x2070), (0x3000, 0x3040), (0xFB00, 0xFB18), (0x1F600, 0x1F650)]
    text = "".join(chr(c) for start, end in blocks for c in range(start, end))
    forms = ["c|upper", "c|lower", "c|capitalize", "[c]", "c.isspace()", "c.splitlines()|first"]
    templates = ["{% for c in text %}{{ " + form + " }}\n{% endfor %}" for form in forms]
    check_templates(render, templates, {"text": text})


def test_damaged_templates_fail_cleanly(render: Render) -> None:
    rng = random.Random(SEED)
    templates = []
    for _ in range(4000):
        pieces = re.findall(r"\w+|\W", rng.choice(STATEMENTS))
        at = rng.randrange(len(pieces))
        pieces[at : at + rng.randrange(3)] = rng.choices(pieces, k=rng.randrange(3))
        templates.append("".join(pieces))
    for status, text in render([{"template": t, "variables": {}} for t in templates]):
        assert status == OK or re.match(r"line \d+, column \d+: ", text)


def test_long_chat_stays_within_limits(render: Render) -> None:
    template = (
        "{% set n = namespace(text='', seen=[]) %}{% for m in messages %}"
        "{% set n.text = n.text + m.content + '|' %}{% set n.seen = n.seen + [m] %}"
        "{% endfor %}{{ n.text | length, n.seen | length }}"
    )
    variables = {"messages": [say("user", "x" * 199)] * 20000}
    assert render([{"template": template, "variables": variables}]) == [(OK, "(4000000, 20000)")]


ERRORS = [
    ("a\n é{{ raise_exception('No.') }}", INVALID, "line 2, column 6: No."),
    ("{{ 1 +\n  user.name }}", INVALID, "line 2, column 8: 'user' is undefined"),
    ("{{ 'a' + 1 }}", INVALID, "line 1, column 8: cannot apply '+' to str and int"),
    ("{{ (1 2) }}", INVALID, "line 1, column 7: expected ')', found a literal int"),
    ("{% if 1 %}{% endfor %}", INVALID, "line 1, column 14: expected 'endif', found 'endfor'"),
    ("{% if 1 %}", INVALID, "column 11: expected 'endif', found the end of the template"),
    ("{{ 'a }}", INVALID, "line 1, column 4: the string has no closing quote"),
    ("{{ 1 | wordwrap }}", UNSUPPORTED, "line 1, column 8: the filter 'wordwrap' is not supported"),
    ("{{ 1 is filter }}", UNSUPPORTED, "the test 'filter' is not supported"),
    ("{{ 'a'.zfill(3) }}", UNSUPPORTED, "'zfill' of a str is not supported"),
    ("{{ lipsum() }}", UNSUPPORTED, "the function 'lipsum' is not supported"),
    ("{% include 'a' %}", UNSUPPORTED, "the tag 'include' is not supported"),
    ("{% for a in b recursive %}{% endfor %}", UNSUPPORTED, "recursive loops"),
    ("{{ 2 ** 63 }}", UNSUPPORTED, "integers past 64 bits"),
    ("{{ range(10 ** 6) }}", INVALID, "the limit is 100000"),
    ("{{ 'a' * 2 ** 62 }}", INVALID, "limit of 64 MiB"),
    ("{% for i in range(99999) %}{{ big }}{% endfor %}", INVALID, "limit of 64 MiB"),
    ("{% for i in range(99999) %}{% set a = big + 'b' %}{% endfor %}", INVALID, "limit of 512 MiB"),
    (
        "{% for i in range(99999) if 'b' in big %}{% endfor %}",
        INVALID,
        "limit of 200000000 operations",
    ),
    ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", INVALID, "limit of 512"),
    ("{% set n = namespace() %}{% set n.n = n %}{{ n }}", INVALID, "limit of 512"),
    ("{{ " + "(" * 9999 + ")" * 9999 + " }}", INVALID, "limit of 512"),
    ("{{ " + "not " * 9999 + "1 }}", INVALID, "limit of 512"),
    ("{{ 1" + " + 1" * 9999 + " }}", INVALID, "limit of 512"),
    ("{% if 1 %}" * 9999, INVALID, "limit of 512"),
    ("a" * (2**20 + 1), INVALID, "the limit is 1048576"),
]


@pytest.mark.parametrize(("template", "status", "message"), ERRORS, ids=lambda v: str(v)[:24])
def test_errors(render: Render, template: str, status: int, message: str) -> None:
    [reply] = render([{"template": template, "variables": {"big": "a" * 2**20}}])
    assert reply[0] == status and message in reply[1], reply
