"""Masks secrets in a request before anything reads it, so that no trace, token or provider gets them."""

from typing import Any

import msgspec

from rollout_farm.dialects.reading import decode
from rollout_farm.errors import ApiError
from rollout_farm.trace.secrets import Secrets

# A task may pass a model's name, or a plain word, from the host. Masked here, it would change what the request means.
_STRUCTURE = frozenset({"model", "role", "type"})


def masked_body(body: bytes, secrets: Secrets) -> bytes:
    if not secrets.may_be_in(body):
        return body

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                secrets.mask(key): item if key in _STRUCTURE and isinstance(item, str) else walk(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [walk(item) for item in value]
        return secrets.mask(value) if isinstance(value, str) else value

    try:
        return msgspec.json.encode(walk(decode(body, object)))
    except RecursionError:
        raise ApiError("invalid", "the JSON is nested too deeply") from None
