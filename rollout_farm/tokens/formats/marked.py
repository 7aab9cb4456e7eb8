"""Finds the calls in a reply, for every format that sets them off with markers.

Models leave markers out, double them, and write them inside arguments. So nothing here counts on their pairing up: what
follows an opening marker, or comes before a closing one, is a call, and is broken if it cannot be read.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

from rollout_farm.tokens.formats.base import ToolFormat, WrittenCall
from rollout_farm.tokens.formats.values import is_json
from rollout_farm.trace.messages import Tools

Reading = tuple[list[WrittenCall], str]
"""Calls, and the prose that follows them."""

_MOST_RETRIES = 200
"""How often one reply is read on past a marker. It bounds the work for a model that repeats itself."""


class MarkedFormat(ToolFormat):
    opens: str
    """A pattern for the markers that open a call, or a list of calls."""
    closes: str = "(?!)"
    head: str = r"\S"
    """A pattern for where a call begins that has lost its opening marker."""

    @abstractmethod
    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        """What stands between two markers. It is `closed` if the second is a closing one."""

    def ends_in_value(self, body: str, calls: Sequence[WrittenCall]) -> bool:
        """Whether the marker after `body` may be part of an argument."""
        return not are_whole(calls)

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return re.compile(f"(?P<opens>{self.opens})|{self.closes}")

    def find(self, text: str, start: int = 0) -> int:
        found = (marker for marker in self._marker.finditer(text, start) if marker["opens"] is not None)
        return next((marker.start() for marker in found if not is_quoted(marker)), -1)

    def read(self, text: str, tools: Tools) -> tuple[str, list[WrittenCall]]:
        markers = [marker for marker in self._marker.finditer(text) if not is_quoted(marker)]
        if not markers:
            return text, []
        starts = [0, *(marker.end() for marker in markers)]
        ends = [*(marker.start() for marker in markers), len(text)]
        opened = [False, *(marker["opens"] is not None for marker in markers)]
        closed = [*(marker["opens"] is None for marker in markers), False]
        prose: list[str] = []
        calls: list[WrittenCall] = []
        index, retries = 0, _MOST_RETRIES
        while index < len(starts):
            start, body = starts[index], text[starts[index] : ends[index]]
            head = re.search(self.head, body) if closed[index] and not opened[index] else None
            if head:
                prose.append(body[: head.start()])
                start, body = start + head.start(), body[head.start() :]
            if body.strip() and (opened[index] or closed[index]):
                found, after = self.read_body(body.lstrip(), closed[index], tools)
                if self.ends_in_value(body, found):
                    for later in range(index + 1, min(index + 1 + retries, len(starts))):
                        retries -= 1
                        longer = text[start : ends[later]].lstrip()
                        whole, rest = self.read_body(longer, closed[later], tools)
                        in_call = len(rest) <= ends[later] - starts[later]
                        if in_call and are_whole(whole) and not self.ends_in_value(longer, whole):
                            found, after, index = whole, rest, later
                            break
                # A tag that holds the name is a marker and a body, and may be doubled too.
                doubled = opened[index] and text.startswith(text[ends[index - 1] : ends[index]], ends[index])
                calls += () if doubled and not re.search("[<{(]", body) else found
                body = after
            prose.append(body)
            index += 1
        if not calls or (opened[-1] and not text[starts[-1] :].strip() and are_whole(calls[-1:])):
            calls.append(broken("", ""))
        return "".join(filter(str.strip, prose)), calls


def are_whole(calls: Sequence[WrittenCall]) -> bool:
    return all(call.name and is_json(call.arguments) for call in calls)


def broken(name: str, written: str) -> WrittenCall:
    """A call that no tool will run. The model gets its own text back in the error."""
    written = written.strip()
    return WrittenCall(name, "{" + written if not written or is_json(written) else written)


def is_quoted(marker: re.Match[str]) -> bool:
    """Whether the marker begins a span of `code`, where it is spoken of and not used."""
    before = marker.string[max(marker.start() - 2, 0) : marker.start()]
    after = marker.string[marker.end() : marker.end() + 80]
    return before.endswith("`") and before != "``" and "`" in after.partition("\n")[0]
