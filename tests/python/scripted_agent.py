"""A puppet that calls the tool `weather`, and answers once it has the result."""

import json

from puppet import write_puppet


def hermes(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


AGENT_SCRIPTS = {
    "call": f"<think>\nI need a tool.\n</think>\n\n{hermes('weather', {'city': 'Paris'})}",
    "answer": "It is dry in Paris.",
}
# It shows every part of a chat but the ids. A user may choose another script by sending its cue.
TEMPLATE = """{{ tools | tojson if tools }}
{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}|{{ m.content }}
{% for call in m.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}{% endfor %}
{% if add_generation_prompt %}[assistant]{% set last = messages[-1] %}
{{ '<|answer|>' if last.role == 'tool' else
   last.content if last.content.startswith('<|') else '<|call|>' }}{% endif %}"""


def write_agent(folder, scripts):
    return write_puppet(folder, TEMPLATE, AGENT_SCRIPTS | scripts)
