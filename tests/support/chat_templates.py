"""Chat templates by name: those that `trl` publishes, and ours for the families that it lacks.

Ours are cut down to the markers, and write a call as their family's published template does.
"""

import importlib.util
from pathlib import Path

TRL = Path(importlib.util.find_spec("trl").submodule_search_locations[0])


def _template(call, before="", after="", opening=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{call}{{% endfor %}}{after}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<assistant>{opening}{{% endif %}}"
    )


def _tags(opener):
    value = "{{ v if v is string else v | tojson }}"
    return f"{{% for k, v in f.arguments.items() %}}{opener}{value}</parameter>\n{{% endfor %}}"


def _dsml(wrapper):
    return _template(
        '<｜DSML｜invoke name="{{ f.name }}">\n{% for k, v in f.arguments.items() %}'
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
        "{{ v if v is string else v | tojson }}</｜DSML｜parameter>\n{% endfor %}"
        "</｜DSML｜invoke>\n",
        f"<｜DSML｜{wrapper}>\n",
        f"</｜DSML｜{wrapper}>",
    )


OURS = {
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "granite": "{{ tools | tojson if tools }}Call with <|tool_call|>{{ messages[0].content }}",
    "hy_v4": (
        "{% set s = ':opensource' %}{% set effort = reasoning_effort | default('high') %}"
        "{{ raise_exception('effort') if effort not in ('high', 'no_think') }}"
        + _template(
            "<tool_call{{ s }}>{{ f.name }}{% for k, v in f.arguments.items() %}"
            "<arg_key{{ s }}>{{ k }}</arg_key{{ s }}><arg_value{{ s }}>"
            "{{ v if v is string else v | tojson }}</arg_value{{ s }}>{% endfor %}"
            "</tool_call{{ s }}>",
            "<think{{ s }}></think{{ s }}><tool_calls{{ s }}>",
            "</tool_calls{{ s }}>",
            "{{ '<think{}>'.format(s) }}{{ '</think{}>'.format(s) if effort == 'no_think' }}",
        )
    ),
    "kimi_k2": _template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
        "<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    "llama4": _template(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        "<|python_start|><|python_end|>",
    ),
    "mimo": _template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _tags("<parameter={{ k }}>")
        + "</function>\n</tool_call>",
        opening="<think></think>",
    ),
    "minimax_m2": _template(
        '<invoke name="{{ f.name }}">\n' + _tags('<parameter name="{{ k }}">') + "</invoke>\n",
        "<minimax:tool_call>\n",
        "</minimax:tool_call>",
        opening="<think>\n",
    ),
    "minimax_m3": (
        "{% macro inside(x) %}{% if x is mapping %}{% for k in x if x[k] is not none %}"
        "~<{{ k }}>{{ inside(x[k]) }}~</{{ k }}>{% endfor %}{% elif x is string %}{{ x }}"
        "{% elif x is sequence %}{% for each in x %}~<item>{{ inside(each) }}~</item>{% endfor %}"
        "{% elif x is not none %}{{ x | tojson }}{% endif %}{% endmacro %}"
        + _template(
            '~<invoke name="{{ f.name }}">{{ inside(f.arguments) }}~</invoke>\n',
            "</mm:think>~<tool_call>\n",
            "~</tool_call>",
            "{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode, '') }}",
        )
    ).replace("~", "]<]minimax[>["),
}


def chat_template(name):
    return OURS.get(name) or (TRL / "chat_templates" / f"{name}.jinja").read_text()
