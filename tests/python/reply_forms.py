"""How each family writes reasoning and calls, and a chat template that does so for each."""

import json
from dataclasses import dataclass, field

from jinja2 import Environment


@dataclass
class Form:
    call: str  # Jinja, with the call as `f`.
    markers: list = field(default_factory=list)
    separator: str = "\n"
    begin: str = ""
    end: str = ""
    think: tuple = ("<think>", "</think>")
    content_begin: str = ""

    @property
    def calls_source(self):
        joined = "{{ '' if loop.first else " + json.dumps(self.separator) + " }}"
        loop = "{% for c in calls %}{% set f = c.function %}" + joined + self.call + "{% endfor %}"
        return GEMMA_VALUE + "{% if calls %}" + self.begin + loop + self.end + "{% endif %}"

    @property
    def template(self):
        return (
            "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
            "{% set calls = m.tool_calls %}" + self.calls_source + "{% endfor %}"
        )

    @property
    def tokens(self):
        return [*self.markers, *(tag for tag in self.think if tag in THINK_TAGS)]

    def write(self, calls=(), content="", reasoning=""):
        environment = Environment()
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        calls = [{"function": {"name": name, "arguments": values}} for name, values in calls]
        thought = reasoning and reasoning.join(self.think)
        text = environment.from_string(self.calls_source).render(calls=calls)
        return thought + (content and self.content_begin + content) + text


THINK_TAGS = "<think>", "</think>", "[THINK]", "[/THINK]"
MISTRAL_THINK = THINK_TAGS[2:]
OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
PLAIN = "{{ v if v is string else v | tojson }}"
TOOL_CALL = ["<tool_call>", "</tool_call>"]
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v.items() %}{{ ',' if not loop.first }}{{ k }}:{{ value(x) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ value(x) }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


def deep(tag):
    return f"<\uff5ctool\u2581{tag.replace(' ', chr(0x2581))}\uff5c>"


def deepseek(call, separator):
    tags = [deep(tag) for tag in ("calls begin", "calls end", "call begin", "call end", "sep")]
    return Form(tags[2] + call + tags[3], tags, separator, *tags[:2])


DSML = "\uff5cDSML\uff5c"


def dsml(calls, gap):
    tag = DSML + gap
    argument = f'<{tag}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">'
    arguments = each(f"{argument}{PLAIN}</{tag}parameter>{{{{ '\\n' }}}}")
    call = f'<{tag}invoke name="{{{{ f.name }}}}">\n{arguments}</{tag}invoke>'
    return Form(call, [DSML], "\n", f"<{DSML}{calls}>\n", f"{{{{ '\\n' }}}}</{DSML}{calls}>")


FORMS = {
    "hermes": Form(f"<tool_call>\n{OBJECT}\n</tool_call>", TOOL_CALL),
    "llama": Form(OBJECT.replace('"arguments"', '"parameters"'), ["<|python_tag|>"], "; "),
    "qwen-xml": Form(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each(f"<parameter={{{{ k }}}}>\n{PLAIN}\n</parameter>\n")
        + "</function>\n</tool_call>",
        TOOL_CALL,
    ),
    "glm": Form(
        "<tool_call>{{ f.name }}"
        + each(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{PLAIN}</arg_value>")
        + "</tool_call>",
        [*TOOL_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        "",
    ),
    "mistral": Form(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        ["[TOOL_CALLS]", "[ARGS]"],
        "",
        think=MISTRAL_THINK,
    ),
    "mistral-list": Form(OBJECT, ["[TOOL_CALLS]"], ", ", "[TOOL_CALLS][", "]", MISTRAL_THINK),
    "harmony": Form(
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
        "{{ f.arguments | tojson }}",
        ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"],
        "<|call|><|start|>assistant",
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        content_begin="<|channel|>final<|message|>",
    ),
    "gemma4": Form(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
        "",
        think=("<|channel>thought\n", "<channel|>"),
    ),
    "deepseek-v3": deepseek(
        f"function{deep('sep')}" + "{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```", "\n"
    ),
    "deepseek-v3.1": deepseek("{{ f.name }}" + deep("sep") + "{{ f.arguments | tojson }}", ""),
    "deepseek-v3.2": dsml("function_calls", ""),
    "deepseek-v4": dsml("tool_calls", ""),
    "deepseek-v4.1": dsml(" calls", " "),
    "lfm": Form(
        "{{ f.name }}(" + each("{{ ', ' if not loop.first }}{{ k }}={{ v | tojson }}") + ")",
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        ", ",
        "<|tool_call_start|>[",
        "]<|tool_call_end|>",
    ),
}


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("tide", ["town"], town=STRING),
    tool("clock"),
    tool(
        "plan",
        ["code", "days"],
        code=STRING,
        days=INTEGER,
        rate={"type": "number"},
        late={"type": "boolean"},
        note={"anyOf": [STRING, {"type": "null"}]},
        stops={"type": "array", "items": STRING},
        place={"type": "object", "properties": {"town": STRING, "floor": INTEGER}},
    ),
]
TIDE, CLOCK = ("tide", {"town": "Ystad"}), ("clock", {})
PLAN = (
    "plan",
    {
        "code": "75001",
        "days": 3,
        "rate": -0.5,
        "late": True,
        "note": None,
        "stops": ["a, b", "é"],
        "place": {"town": "Lund", "floor": 2},
    },
)
