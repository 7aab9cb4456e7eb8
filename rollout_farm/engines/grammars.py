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


def json_or_call_grammar(schema: dict[str, Any], answer: Spelled, calls: Sequence[Spelled]) -> Grammar:
    """Either `answer` and then JSON, or one of `calls` and then anything, so that it suits every tool format."""
    as_json = _sequence(answer, {"type": "json_schema", "json_schema": schema or {"type": "object"}})
    any_call = {"type": "or", "elements": [_sequence(call) for call in calls]}
    either = {"type": "or", "elements": [as_json, _sequence((), any_call, {"type": "any_tokens"})]}
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": either})}


def _sequence(start: Spelled, *rest: Grammar) -> Grammar:
    fixed = [
        {"type": "token", "token": piece} if isinstance(piece, int) else {"type": "const_string", "value": piece}
        for piece in start
    ]
    return {"type": "sequence", "elements": [*fixed, *rest]}
