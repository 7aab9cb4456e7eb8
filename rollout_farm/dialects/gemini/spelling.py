"""Google's own spellings: a field has two names, bytes have two alphabets, and schemas are OpenAPI's."""

import base64
import re
from typing import Any

from rollout_farm.dialects.reading import Json, take
from rollout_farm.errors import ApiError

_COUNTS = re.compile(r"(min|max)(Items|Length|Properties)")
_BASE64 = re.compile(r"(?:[\w+/-]{4})*(?:[\w+/-]{2}==|[\w+/-]{3}=)?", re.ASCII)
_WRAPPED = "b3BhcXVl"
"""It is "opaque" in base64."""


def camel(fields: Any) -> Json:
    """An object with its own keys in camel case, and without its nulls."""
    if not isinstance(fields, dict):
        raise ApiError("invalid", f"expected an object, not {fields!r:.60}")
    return {camel_name(key): value for key, value in fields.items() if value is not None}


def camel_name(key: str) -> str:
    return re.sub("_([a-z])", lambda match: match[1].upper(), key) if "_" in key else key


def standard_base64(data: str) -> str:
    return data.replace("-", "+").replace("_", "/") + "=" * (-len(data) % 4)


def as_bytes(signature: str) -> str:
    """Clients decode a signature as base64, which another dialect's may not be."""
    return signature if _BASE64.fullmatch(signature) else _WRAPPED + base64.b64encode(signature.encode()).decode()


def from_bytes(signature: str) -> str:
    if not signature.startswith(_WRAPPED):
        return signature
    try:
        return base64.b64decode(standard_base64(signature.removeprefix(_WRAPPED))).decode()
    except ValueError:
        return signature


def json_schema(schema: Any) -> Json:
    """From Google's `Schema`, which must be known to be shallow."""
    fields = camel(schema)
    order, nullable = take(fields, "propertyOrdering", list, []), fields.get("nullable")
    result: Json = {}
    for key, value in fields.items():
        if key == "type":
            if (kind := take(fields, key, str).lower()) != "type_unspecified":
                result[key] = [kind, "null"] if nullable else kind
        elif key in ("properties", "defs"):
            members = take(fields, key, dict)
            names = sorted(members, key=lambda name: order.index(name) if name in order else len(order))
            result["$defs" if key == "defs" else key] = {name: json_schema(members[name]) for name in names}
        elif key == "ref":
            result["$ref"] = take(fields, key, str).replace("#/defs/", "#/$defs/")
        elif key == "items":
            result[key] = json_schema(value)
        elif key == "anyOf":
            result[key] = [*map(json_schema, take(fields, key, list)), *([{"type": "null"}] if nullable else [])]
        elif _COUNTS.fullmatch(key) and isinstance(value, str) and re.fullmatch("[0-9]{1,18}", value):
            result[key] = int(value)
        elif key not in ("nullable", "propertyOrdering"):
            result[key] = value
    return result
