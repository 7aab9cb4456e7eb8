"""A world's state is a JSON object. A change to one is a JSON merge patch, in which null removes a key."""

from typing import Any

ANYTHING = "<any>"


def patched(state: Any, patch: Any) -> Any:
    """
    >>> patched({"a": {"b": 1, "c": 2}, "d": 3}, {"a": {"b": 9}, "d": None})
    {'a': {'b': 9, 'c': 2}}
    """
    if not isinstance(patch, dict):
        return patch
    state = state if isinstance(state, dict) else {}
    merged = state | {key: patched(state.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if patch.get(key, True) is not None}


def difference(start: dict[str, Any], end: dict[str, Any]) -> dict[str, Any]:
    """The patch that turns the first state into the second."""
    patch = {}
    for key in start | end:
        before, after = start.get(key), end.get(key)
        if not same(before, after):
            patch[key] = difference(before, after) if isinstance(before, dict) and isinstance(after, dict) else after
    return patch


def same(found: Any, due: Any) -> bool:
    """A null is as good as an absent key, true is not 1, and `ANYTHING` in `due` stands for any value."""
    if due == ANYTHING:
        return True
    if isinstance(found, dict) and isinstance(due, dict):
        return all(same(found.get(key), due.get(key)) for key in found | due)
    if isinstance(found, list) and isinstance(due, list):
        return len(found) == len(due) and all(map(same, found, due))
    return bool(found == due) and isinstance(found, bool) == isinstance(due, bool)
