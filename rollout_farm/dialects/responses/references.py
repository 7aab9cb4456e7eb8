"""An `item_reference` names an item of an earlier reply. It is replaced by that item before the body is read."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from rollout_farm.dialects.continuations import Continuations
from rollout_farm.dialects.reading import Json, decode, inside, take
from rollout_farm.dialects.sse import EventSplitter
from rollout_farm.errors import ApiError

_ITEMS_PER_REPLY = 8


class Unresolved(ApiError):
    """The body holds a reference."""


class _Head(msgspec.Struct):
    type: Any = None
    id: Any = None
    role: Any = None


class _Response(msgspec.Struct):
    output: list[Json] = []
    response: "_Response | None" = None


class References:
    """The items of one trace's latest replies."""

    def __init__(self) -> None:
        self._items: Continuations[Json] = Continuations(_ITEMS_PER_REPLY)

    def add(self, items: Iterable[Json]) -> None:
        for item in items:
            if isinstance(id := item.get("id"), str):
                self._items.add(id, item)

    def add_relayed(self, sent: bytes) -> None:
        """A provider's items have its own ids. `sent` is its body, or the last events of its stream."""
        bodies = [sent] if sent.lstrip().startswith(b"{") else [event.data for event in EventSplitter().feed(sent)]
        for body in bodies:
            with suppress(ApiError):
                found = decode(body, _Response)
                self.add((found.response or found).output)

    def resolved(self, body: bytes) -> bytes:
        fields = decode(body, dict[str, msgspec.Raw])
        items = [self._item(raw, index) for index, raw in enumerate(decode(fields["input"], list[msgspec.Raw]))]
        return msgspec.json.encode({**fields, "input": items})

    def _item(self, raw: msgspec.Raw, index: int) -> msgspec.Raw | Json:
        with inside(f"input[{index}]"):
            head = msgspec.structs.asdict(decode(raw, _Head))
            if not is_reference(head):
                return raw
            if (item := self._items.get(id := take(head, "id", str))) is None:
                raise ApiError("invalid", f"the `item_reference` {id!r:.80} names no stored item of this rollout")
            return item


def is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (not kind and item.get("id") is not None and item.get("role") is None)
