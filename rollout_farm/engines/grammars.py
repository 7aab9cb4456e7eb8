"""Grammars for a reply, as vLLM's `structured_outputs` takes them."""

import json
from collections.abc import Sequence
from typing import Any

Grammar = dict[str, Any]
Spelled = Sequence[int | str]
"""Control tokens, and the text between them."""


def json_grammar(schema: dict[str, Any]) -> Grammar:
    """An empty schema stands for any JSON object."""
    return {"json": schema or {"type": "object"}}


def call_grammar(calls: Sequence[Spelled]) -> Grammar:
    """One of `calls` and then anything, so that it suits every tool format."""
    return _structural_tag(_any_call(calls))


def json_or_call_grammar(schema: dict[str, Any], answer: Spelled, calls: Sequence[Spelled]) -> Grammar:
    """Either `answer` and then JSON, or what `call_grammar` allows."""
    as_json = _sequence(answer, {"type": "json_schema", "json_schema": schema or {"type": "object"}})
    return _structural_tag({"type": "or", "elements": [as_json, _any_call(calls)]})


def _structural_tag(form: Grammar) -> Grammar:
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": form})}


def _any_call(calls: Sequence[Spelled]) -> Grammar:
    starts = [{"type": "or", "elements": [_sequence(call) for call in calls]}] if all(calls) else []
    return _sequence((), *starts, {"type": "any_tokens"})


def _sequence(start: Spelled, *rest: Grammar) -> Grammar:
    fixed = [
        {"type": "token", "token": piece} if isinstance(piece, int) else {"type": "const_string", "value": piece}
        for piece in start
    ]
    return {"type": "sequence", "elements": [*fixed, *rest]}
