"""A patch is a change to a config's values: tables merge, None removes a key, and tasksets go by their names.

{"sampling": {"temperature": 0.8}, "tasksets": {"easy": None, "hard": {"id": "arithmetic", "digits": 3}}}
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from rollout_farm.store.manifest import label_of

Key = tuple[str, ...]
CHANGEABLE: tuple[Key, ...] = (
    *((name,) for name in ("tasksets", "harnesses", "runtime", "sampling", "limits", "shards", "advantages")),
    ("run", "group_size"),
    ("run", "concurrency"),
)
"""What may differ from one step of `serve` to the next."""


def leaves(patch: Mapping[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in patch.items():
        if isinstance(value, dict):
            yield from leaves(value, (*above, name))
        else:
            yield (*above, name), value


def set_key(table: dict[str, Any], key: Key, value: Any) -> None:
    for name in key[:-1]:
        if not isinstance(table.get(name), dict):
            table[name] = {}
        table = table[name]
    table[key[-1]] = value


def patched(values: Mapping[str, Any], settings: Mapping[Key, Any]) -> dict[str, Any]:
    tree = deepcopy(by_label(values))
    for key, value in settings.items():
        if value is not None:
            set_key(tree, key, value)
            continue
        table: Any = tree
        for name in key[:-1]:
            table = table.get(name) if isinstance(table, dict) else None
        if isinstance(table, dict):
            table.pop(key[-1], None)
    named = (each if label_of(each) == label else each | {"name": label} for label, each in tree["tasksets"].items())
    return tree | {"tasksets": list(named)}


def difference(was: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """The patch between two configs' values."""
    return _difference(by_label(was), by_label(now))


def by_label(values: Mapping[str, Any]) -> dict[str, Any]:
    return {**values, "tasksets": {label_of(each): each for each in values.get("tasksets", ())}}


def _difference(was: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    patch: dict[str, Any] = {}
    for name in {**was, **now}:
        old, new = was.get(name), now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            patch |= {name: inner} if (inner := _difference(old, new)) else {}
        elif old != new:
            patch[name] = new
    return patch
