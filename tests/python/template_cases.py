"""Inputs for test_chat_template.py: conversations, and random expressions and templates."""

import random
from typing import Any

Json = dict[str, Any]

TOOLS: list[Json] = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": 'Tomorrow\'s weather, in "°C" <or> °F & wind.',
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "A name, such as 東京."},
                    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
                    "hours": {"type": "array", "items": {"type": "integer", "maximum": 23}},
                    "near": {
                        "type": "object",
                        "properties": {"km": {"type": ["number", "null"], "minimum": 1e-05}},
                        "required": ["km"],
                    },
                },
                "required": ["city"],
            },
            "return": {"type": "string"},
        },
    },
    {
        "type": "function",
        "function": {
            "name": "now",
            "description": "The time.",
            "parameters": {"type": "object", "properties": {}},
        },
    },
]


def say(role: str, content: Any, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_chat(arguments: Any, content: str | None) -> list[Json]:
    return [
        say("user", "Will it rain?"),
        say("assistant", content, tool_calls=[call("abcdefgh1", "forecast", arguments)]),
        say("tool", '{"rain": true}', tool_call_id="abcdefgh1", name="forecast"),
        say("assistant", "Yes."),
        say("user", "Thanks."),
    ]


ARGUMENTS = {"city": "Köln", "hours": [6, 18], "near": {"km": 2.5}, "exact": False, "tag": None}
SYSTEM = say("system", "Be brief.\n")
TURNS = [say("user", " Hi 👋\u00a0"), say("assistant", "\nHello.\r\n"), say("user", "{{ 2 + 2 }}?")]
INLINE_REASONING = [
    say("user", "2 + 2?"),
    say("assistant", "<think>\nAdd them.\n</think>\n\n4"),
    say("user", "And 3 + 3?"),
    say("assistant", "<think>Again.</think>6"),
]
FIELD_REASONING = [
    say("user", "2 + 2?"),
    say("assistant", "4", reasoning_content="\nAdd them.\n", thinking="Add them."),
    say("user", "And 3 + 3?"),
    say("assistant", "6", reasoning_content="Again.", thinking="Again."),
]
PARALLEL_CALLS = [
    say("user", "Time and weather?"),
    say(
        "assistant",
        "Looking.",
        tool_calls=[call("abcdefgh1", "now", {}), call("abcdefgh2", "forecast", ARGUMENTS)],
    ),
    say("tool", "Dry", tool_call_id="abcdefgh2", name="forecast"),
    say("tool", "Noon", tool_call_id="abcdefgh1", name="now"),
]
PARTS = [
    say("user", [{"type": "image"}, {"type": "text", "text": "What is it? "}]),
    say("assistant", [{"type": "text", "text": "A cat."}]),
]
PROMPT = {"add_generation_prompt": True}

CHATS: dict[str, Json] = {
    "one turn": {"messages": TURNS[:1]},
    "turns": {"messages": TURNS, **PROMPT},
    "system": {"messages": [SYSTEM, *TURNS], **PROMPT},
    "out of turn": {"messages": [TURNS[0], TURNS[0], SYSTEM]},
    "inline reasoning": {"messages": INLINE_REASONING},
    "field reasoning": {"messages": FIELD_REASONING},
    "thinking off": {"messages": INLINE_REASONING[:3], "enable_thinking": False, **PROMPT},
    "thinking on": {
        "messages": FIELD_REASONING[:3],
        "enable_thinking": True,
        "reasoning_effort": "high",
        **PROMPT,
    },
    "tools": {"messages": [SYSTEM, TURNS[0]], "tools": TOOLS, **PROMPT},
    "tool call": {"messages": tool_chat(ARGUMENTS, ""), "tools": TOOLS, **PROMPT},
    "tool call as text": {"messages": tool_chat('{"city": "Köln"}', None), "tools": TOOLS},
    "parallel calls": {"messages": PARALLEL_CALLS, "tools": TOOLS, **PROMPT},
    "content parts": {"messages": PARTS, **PROMPT},
    "documents": {"messages": TURNS, "documents": [{"title": "A", "text": "B"}], **PROMPT},
}

# Operands are variables, because Jinja folds constants by slightly different rules.
OPERANDS: dict[str, list[Any]] = {
    "int": [0, 1, 2, 3, -1, -7, 12, True, False],
    "real": [0.0, 0.1, -2.5, 2.675, 1e-05, 1e15, 1e16, 123456.789],
    "str": [
        "", "a", " ", ",", "a,b,,A", " two  words\n", "it's \"so\" <b>&\\", "Straße ΟΔΟΣ ǆ İ",
        "日本\u3000語😀\x7f\x00", "l1\r\nl2\n\nl3\u2028", " 1_0 ", "-3.5e1", "o'neil-x (y)",
    ],
    "list": [
        [], [3, 1, 2, 1], ["b", "A", "a", "é"], [0, "", None, 1.5, [1], {}], [["k", 1], ["j", 2]],
        [{"k": "b", "n": 2}, {"k": "A", "n": 1}, {"k": "a", "n": 2, "o": {"p": 1}}],
    ],
    "dict": [{}, {"b": 1, "A": 3, "a": 2}, {"k": [1, {"x": None}], "é": {}, "pop": "😀"}],
}  # fmt: skip
VARIABLES = {f"{kind}{i}": v for kind, values in OPERANDS.items() for i, v in enumerate(values)}

# Forms by the type that they usually give. A word after $ stands for an expression of that type.
FORMS = {
    "int": """$int + $int * $int; $int - $int - $int; $int // $int; $num % $int; -$int; $int|abs
        $str|length; $list|count; $dict|length; $any|int; $str|int(5, 16); $list|sum; $list|max
        $str.find($str); $str.rfind($str, $int); $str.count($str); $str.index($str, $int, $int)
        $list.count($any); $list.index($any); $list|sum(attribute='n', start=$int); int3 ** int2""",
    "real": """$num / $num; $num // $real; $real % $num; $num * $real; $real - $num; $any|float
        $real|round; $num|round(2); $num|round(1, 'ceil'); $real|round(method='floor')
        int2 ** int4; $real|abs""",
    "bool": """$any == $any; $any != $any; $num < $num <= $num; $str >= $str; $list > $list
        $any in $list; $str not in $str; $any in $dict; not $any; $any and $any or $any
        $any is defined; $any is not none; $any is string; $any is number; $any is integer
        $any is float; $any is boolean; $any is mapping; $any is iterable; $any is sequence
        $any is true; $any is sameas false; $int is odd; $int is divisibleby($int); $any is callable
        $str is lower; $str.isupper(); $str.isspace(); $str.startswith($str); $any is in($list)
        $str.endswith(($str, $str), $int); $str is escaped""",
    "str": """$str + $str; $any ~ $any; $str * $int; $str[$int]; $str[$int:$int]; $str[::$int]
        $any|string; $any|trim; $str|trim($str); $any|upper; $str|lower; $str|capitalize; $str|title
        $str.title(); $str.lstrip($str); $str.rstrip(); $str.replace($str, $str); $str|safe; $any|e
        $any|replace($str, $any, $int); $list|join($str); $list|join(attribute='k'); $str|reverse
        $str.join($list); $any|tojson; $any|tojson(indent=$int); $any|tojson(true, sort_keys=true)
        $any|tojson(separators=(',', ':'), indent='>'); $str|indent; $str|indent(1, $int, $int)
        '%s|%-6r|%%' % ($any, $any); '%+05d %.2f %8.3e'|format($num, $num, $num); '%(a)3s' % $dict
        '{} {{{k}}}'.format($any, k=$any); $str.removeprefix($str); $str.removesuffix($str)""",
    "list": """$list + $list; $list * $int; [$any, $any]; ($any,); $list[$int:]; $any|list
        $list[$int:$int:$int]; range($int)|list; range($int, $int, $int)[::$int]; $list|reverse|list
        $str.split(); $str.split($str); $str.split(none, $int); $str.rsplit($str, $int)
        $str.rsplit(maxsplit=$int); $str.splitlines(); $str.partition($str); $str.rpartition($str)
        $list|sort; $list|sort($int, $int); $list|sort(attribute='n,k'); $list|unique|list
        $list|select|list; $list|reject('string')|list; $list|select('>', $int)|list
        $list|selectattr('n', 'eq', 2)|list; $list|rejectattr('o')|list; $list|map('upper')|list
        $list|map(attribute='o.p', default=$any)|list; $list|map(attribute='0')|list; $dict.keys()
        $dict|items|list; $dict.items(); $dict.values()|list; $dict|dictsort
        $dict|dictsort(true, 'value', $int)""",
    "dict": """{$str: $any, 'a': $any}; {$num: 1, none: 2}; dict($dict, a=$any); dict(list4)""",
    "any": """$any if $any else $any; $any if $any; $list[$int]; $dict[$str]; $dict.k; $dict.pop
        $dict['pop']; $dict.get($str); $dict.get('a', $any); $any|default($any); $any|d($any, true)
        $list|first; $any|last; $list|min; $list.0; missing; none; namespace(a=$any).a""",
}


def random_expression(rng: random.Random, kind: str, depth: int) -> str:
    """Mostly well typed; the rest checks that the same things are errors."""
    if kind == "num":
        kind = rng.choice(["int", "real"])
    elif kind == "any" or rng.random() < 0.04:
        kind = rng.choice(list(FORMS))
    if depth == 0 or rng.random() < 0.1:
        kind = kind if kind in OPERANDS else rng.choice(list(OPERANDS))
        return f"{kind}{rng.randrange(len(OPERANDS[kind]))}"
    first, *rest = rng.choice(FORMS[kind].replace("\n", ";").split(";")).strip().split("$")
    for part in rest:
        hole = next(k for k in [*FORMS, "num"] if part.startswith(k))
        first += random_expression(rng, hole, rng.randrange(depth)) + part[len(hole) :]
    return f"({first})"


def random_layout(rng: random.Random, depth: int) -> str:
    """Tags with every kind of white-space control, amid every kind of white space."""

    def tag(body: str, mark: str = "%") -> str:
        left, right = rng.choices(["", "", "-", "+"], k=2)
        return f"{{{mark}{left} {body} {right}{mark}}}"

    def text() -> str:
        return "".join(
            rng.choices(
                [" ", " ", "\t", "\n", "\n", "\r\n", "\r", "\u00a0", "x"], k=rng.randrange(4)
            )
        )

    def piece() -> str:
        choice = rng.randrange(5 if depth else 4)
        if choice == 0:
            return "{{" + rng.choice(["", "-", "+"]) + " 1 " + rng.choice(["", "-"]) + "}}"
        if choice == 1:
            return tag("note", "#")
        if choice == 2:
            return tag("set a = 1")
        if choice == 3:
            return "{% raw " + rng.choice(["", "-"]) + "%}" + text() + "{{" + text() + tag("endraw")
        return tag("if true") + random_layout(rng, depth - 1) + tag("endif")

    return "".join(text() + piece() for _ in range(rng.randrange(4))) + text()
