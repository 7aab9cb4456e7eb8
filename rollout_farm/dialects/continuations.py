"""For dialects in which a request may name an earlier reply, in place of sending its history again."""

from typing import Generic, TypeVar

T = TypeVar("T")

MAX_REMEMBERED = 1024


class Continuations(Generic[T]):
    """What the ids of one trace's latest replies stand for."""

    def __init__(self, per_reply: int = 1) -> None:
        self._per_reply = per_reply
        self._known: dict[str, T] = {}

    def add(self, id: str, history: T) -> None:
        self._known[id] = history
        if len(self._known) > self._per_reply * MAX_REMEMBERED:
            del self._known[next(iter(self._known))]

    def get(self, id: str) -> T | None:
        return self._known.get(id)
