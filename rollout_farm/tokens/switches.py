"""Turns what a request asks of the model's reasoning into variables of its chat template."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from rollout_farm.errors import ApiError
from rollout_farm.tokens.layout import Layout
from rollout_farm.tokens.template import TemplateRefusal
from rollout_farm.trace.calls import Thinking
from rollout_farm.trace.messages import Message

_SWITCHES = ("enable_thinking", "thinking")
_EFFORTS = ("reasoning_effort", "reasoning_strength")
_FROM_THE_REQUEST = ("messages", "tools", "add_generation_prompt")


class Switches(NamedTuple):
    template_args: str
    """The variables that the request sets, as JSON. Empty if it sets none."""
    overruled: dict[str, str]
    """What it asked for in vain, as in `Call.overruled`."""


def switches_for(layout: Layout, asked: Thinking) -> Switches:
    """The run's own `template_args` stand. So does a template that has no such variable, or refuses the value."""
    template, given = layout.template, json.loads(asked.template_args or "{}")
    args: dict[str, Any] = {}
    overruled: dict[str, str] = {}

    def set_one_of(names: tuple[str, ...], value: Any) -> bool:
        name = next((name for name in names if name in template.names and name not in _FROM_THE_REQUEST), None)
        if name is None:
            return False
        if name in (known := args | template.variables):
            return bool(known[name] == value)
        if takes := _prints(with_args(layout, json.dumps(args | {name: value}))):
            args[name] = value
        return takes

    for name, value in given.items():
        if not set_one_of((name,), value):
            overruled[f"chat_template_kwargs.{name}"] = json.dumps(value)
    enabled = asked.enabled if asked.enabled is not None or not asked.effort else asked.effort != "none"
    switched = enabled is not None and set_one_of(_SWITCHES, enabled)
    # Without a switch, a model reasons either always or never.
    is_so = template.names.isdisjoint(_SWITCHES) and enabled == bool(layout.traits.thinking_tags)
    if asked.enabled is not None and not (switched or is_so):
        overruled["thinking"] = json.dumps(asked.enabled)
    if asked.effort and not (asked.effort == "none" and switched) and not set_one_of(_EFFORTS, asked.effort):
        overruled["reasoning_effort"] = json.dumps(asked.effort)
    return Switches(json.dumps(args, sort_keys=True) if args else "", overruled)


def with_args(layout: Layout, template_args: str) -> Layout:
    """A client's text stays text here too."""
    variables = layout.vocabulary.shield_json(json.loads(template_args))
    return replace(layout, template=layout.template.with_variables(variables))


def _prints(layout: Layout) -> bool:
    try:
        layout.render([Message.of("user", "Hello")])
    except (TemplateRefusal, ApiError):
        return False
    return True
