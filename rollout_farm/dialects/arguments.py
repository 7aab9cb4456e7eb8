"""Tool arguments, where a format needs an object and the model may have written anything.

`{"path": "a` travels as `{"_malformed_arguments": "{\\"path\\": \\"a"}`, so that the harness answers with a tool error
and its echo gives back what the model wrote.
"""

import json

import msgspec

from rollout_farm.dialects.reading import Json, shallow
from rollout_farm.errors import ApiError

MALFORMED = "_malformed_arguments"


def parsed(arguments: str) -> Json | None:
    try:
        return shallow(msgspec.json.decode(arguments, type=Json))
    except (ValueError, RecursionError, ApiError):
        return None


def is_wrapper(value: Json | None) -> bool:
    return value is not None and len(value) == 1 and isinstance(value.get(MALFORMED), str)


def to_object(arguments: str) -> Json:
    value = parsed(arguments)
    return {MALFORMED: arguments} if value is None or is_wrapper(value) else value


def from_object(value: Json) -> str:
    """Spaced as models and chat templates write JSON, so that most echoes equal what was sampled."""
    return str(value[MALFORMED]) if is_wrapper(value) else json.dumps(shallow(value), ensure_ascii=False)


def well_formed(arguments: str) -> str:
    """Servers that apply a chat template parse the arguments in a history, and refuse it if they are broken."""
    return json.dumps({MALFORMED: arguments}, ensure_ascii=False) if parsed(arguments) is None else arguments
