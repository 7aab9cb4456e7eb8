"""Things that get a new name in each play, such as a temporary folder or Codex's session of a running command.

The model knows them by their recorded names, and the sandbox by their new ones. So each side is told its own.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollout_farm.trace.messages import Message, Text

# A name is known only by where it stands, never by its shape alone: a task's secret may be a number or a UUID too.
_PLACES = {
    kind: re.compile(pattern, re.MULTILINE)
    for kind, pattern in {
        "session": r'(?:\bsession ID |"session_id\\?": ?)(\d+)\b',
        "pid": r"(?:\b(?i:p?pid|pgid|process id)\\?\"?[:= ] ?|/proc/|&\s+\[\d+\] |\bps -f?p ?|server process \["
        r"|(?:\b|\\n)kill(?: -s \w+| -\w+)? )(\d+(?: \d+)*)\b",
        "port": r"(?:localhost:|127\.0\.0\.1:|0\.0\.0\.0:|\bport )((?:3[2-9]|[45]\d|60)\d{3})\b",
        "temporary": r"(?:/|\b(?=tmp\.))(tmp\.[A-Za-z0-9]{10}|tmp[a-z0-9_]{8}|pytest-\d+|pip-[a-z-]+-[a-z0-9_]{8}"
        r"|rollout-farm\.[\w.-]+\.[a-z0-9_]{8}|[0-9a-f]{64}/background-shells/[0-9a-f-]{36})(?![\w-])",
        "agent": r'\b(?:agent_id|agentId|submission_id)\\?"?: ?\\?"?([0-9a-f-]{16,})',
        "job": r"(?:\bbackground with ID: |\bBackground shell started\.\nid: )(\w+)",
        "host": r"\w@([0-9a-f]{12})\b",
        "commit": r"(?:\bcommit |\[[\w./-]+ (?:\(root-commit\) )?)([0-9a-f]{7,40})"
        r"(?=\b.{0,200}(?:\n|\\n)(?:Author: | \d+ files? changed))",
    }.items()
}
SESSION_LIST = re.compile(r"<command_sessions>([^<]*)")
"""Codex's, in an order that depends on the ids."""
_WORD = re.compile(r"[\w.-]+")
_NUMBER = re.compile(r"\b\d+\b")
_DISTINCTIVE = 7
"""A name of this length, unless it is a number, is changed wherever it stands."""

_Pairs = dict[tuple[str, str], str]
"""From a kind of thing and one name of it to the other."""


@dataclass(slots=True)
class Names:
    _recorded: _Pairs = field(default_factory=dict)
    _new: _Pairs = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self._recorded)

    def copy(self) -> "Names":
        return Names(dict(self._recorded), dict(self._new))

    def learn(self, recorded: str, new: str) -> None:
        """From two texts that should say the same."""
        for kind, place in _PLACES.items():
            before, now = (_WORD.findall(" ".join(place.findall(text))) for text in (recorded, new))
            if len(before) == len(now):
                for pair in zip(before, now, strict=True):
                    self.add(kind, *pair)

    def add(self, kind: str, recorded: str, new: str) -> None:
        if recorded != new:
            self._recorded[kind, new], self._new[kind, recorded] = recorded, new

    def forget_reused(self, new: str) -> None:
        """A process id is soon given out again. Once the model has seen it anew, it may mean the new process."""
        for number in _NUMBER.findall(new):
            if ("pid", number) not in self._recorded:
                self._new.pop(("pid", number), None)

    def as_recorded(self, text: str) -> str:
        return _renamed(text, self._recorded)

    def as_new(self, text: str) -> str:
        return _renamed(text, self._new)


def with_texts(message: Message, change: Callable[[str], str]) -> Message:
    """With its text and its calls' arguments changed. The same object, if that changes nothing."""
    changed = replace(
        message,
        content=tuple(Text(change(part.text)) if isinstance(part, Text) else part for part in message.content),
        tool_calls=tuple(replace(call, arguments=change(call.arguments)) for call in message.tool_calls),
    )
    return message if changed == message else changed


def _renamed(text: str, pairs: _Pairs) -> str:
    anywhere = {name: other for (_, name), other in pairs.items() if len(name) >= _DISTINCTIVE and not name.isdigit()}
    for kind in sorted({kind for kind, name in pairs if name not in anywhere}):
        others = {name: pairs[of, name] for of, name in pairs if of == kind and name not in anywhere}
        for place in (_PLACES[kind], SESSION_LIST) if kind == "session" else (_PLACES[kind],):
            text = _in_place(text, place, others)
    if present := sorted((name for name in anywhere if name in text), key=len, reverse=True):
        text = re.sub(rf"(?:{'|'.join(map(re.escape, present))})(?![0-9A-Za-z])", lambda name: anywhere[name[0]], text)
    return text


def _in_place(text: str, place: re.Pattern[str], others: dict[str, str]) -> str:
    def rename(found: re.Match[str]) -> str:
        names = _WORD.sub(lambda name: others.get(name[0], name[0]), found[1])
        return text[found.start() : found.start(1)] + names + text[found.end(1) : found.end()]

    return place.sub(rename, text)
