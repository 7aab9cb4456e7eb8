"""Codex tells its model that a subagent has ended in whichever call comes next, which differs from play to play.

So in a replay each such notice is put where the record has it. One that the record lacks waits for the first new call.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from rollout_farm.trace.messages import Message

_START = "<subagent_notification>"
_Key = tuple[str, int]
"""A notice's text, and how many times its conversation has had that text."""


class Notices:
    """The place of a notice is the id of the tool result before it."""

    def __init__(self, recorded_prompts: Iterable[list[Message]]) -> None:
        self._places: dict[_Key, tuple[str, Message]] = {}
        self._recorded_results: set[str] = set()
        self._seen_results: set[str] = set()
        for prompt in recorded_prompts:
            self._recorded_results.update(_results(prompt)[-1:])
            for at, key, place in _notices(prompt, str):
                self._places.setdefault(key, (place, prompt[at]))

    def in_place(self, messages: list[Message], as_recorded: Callable[[str], str]) -> list[Message]:
        found = list(_notices(messages, as_recorded))
        if not found and not self._places:
            return messages
        results, moved = _results(messages), set()
        self._seen_results.update(results)
        compacted = self._seen_results.difference(results)
        for at, key, place in found:
            if key in self._places:
                if self._places[key][0] not in compacted:
                    moved.add(at)
            elif place in self._recorded_results:
                moved.add(at)
                if results[-1] not in self._recorded_results:
                    self._places[key] = results[-1], messages[at]
        placed = []
        for message in (message for at, message in enumerate(messages) if at not in moved):
            placed += [message, *(notice for place, notice in self._places.values() if place == message.tool_call_id)]
        return placed


def _results(messages: list[Message]) -> list[str]:
    return [message.tool_call_id for message in messages if message.tool_call_id]


def _notices(messages: list[Message], as_recorded: Callable[[str], str]) -> Iterator[tuple[int, _Key, str]]:
    place, seen = None, Counter[str]()
    for at, message in enumerate(messages):
        place = message.tool_call_id or place
        if place and message.role == "user" and message.text.startswith(_START):
            seen[text := as_recorded(message.text)] += 1
            yield at, (text, seen[text]), place
