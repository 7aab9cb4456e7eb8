"""Finds the calls in a reply, for every format that sets them off with markers.

Models leave markers out, double them, and write them inside arguments. So nothing here counts on their pairing up: what
follows an opening marker, or comes before a closing one, is a call, and is broken if it cannot be read.
"""

import re
from abc import abstractmethod
from bisect import bisect_left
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
    bare: str = "(?!)"
    """A pattern for the start of a call that is unmistakable without any marker."""
    quote: str = r'(?<!\\)"'
    """A pattern for what a string stands between."""
    value_tag: re.Pattern[str] | None = None
    """What values stand between, if they have no quotes. Its group `closes` is set at the end of one."""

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
            return self._read_bare(text, tools)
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
                last, certain = self._reach(text, markers, start, index, are_whole(found))
                if last > index:
                    longer = text[start : ends[last]].lstrip()
                    whole, rest = self.read_body(longer, closed[last], tools)
                    if not certain or any(opened[index + 1 : last + 1]) or not are_whole(whole):
                        whole, rest = [broken(found[0].name if found else "", longer)], ""
                    found, after, index = whole, rest, last
                # A tag that holds the name is a marker and a body, and may be doubled too.
                doubled = opened[index] and text.startswith(text[ends[index - 1] : ends[index]], ends[index])
                calls += () if doubled and not re.search("[<{(]", body) else found
                body = after
            prose.append(body)
            index += 1
        if not calls or (opened[-1] and not text[starts[-1] :].strip() and are_whole(calls[-1:])):
            calls.append(broken("", ""))
        return "".join(filter(str.strip, prose)), calls

    def _read_bare(self, text: str, tools: Tools) -> tuple[str, list[WrittenCall]]:
        """A call with no marker runs if it begins a line. Within a sentence, it may be only spoken of."""
        found = re.search(rf"(?<!\S)(?:{self.bare})", text)
        if not found or (before := text[: found.start()]).count("`") % 2:
            return text, []
        if before.rpartition("\n")[2].strip():
            return before, [broken("", text[found.start() :])]
        return self.read(before + self.opening + text[found.start() :], tools)

    def _reach(
        self, text: str, markers: Sequence[re.Match[str]], start: int, index: int, whole: bool
    ) -> tuple[int, bool]:
        """The marker that ends the call at `start`, if that at `index` is in a value, and whether that is certain."""

        def end(at: int) -> int:
            return markers[at].start() if at < len(markers) else len(text)

        last, certain = index, True
        if not whole and (depth := self._depth(text[start : end(index)])) > 0:
            # A value is still open, so the calls that follow are quoted in it.
            for later in range(index + 1, min(index + _MOST_RETRIES, len(markers)) + 1):
                depth += self._depth(text[markers[later - 1].end() : end(later)])
                if (depth if self.value_tag else depth % 2) <= 0:
                    return later, False
            is_closed = index == len(markers) or markers[index]["opens"] is None
            return index if is_closed else len(markers), False
        if not self.value_tag:
            # A quote that nothing opened shows that an earlier one was part of the string.
            ends_twice = [marker["opens"] for marker in markers[index : index + 2]] == [None, None]
            return index + (ends_twice and self._depth(text[markers[index].end() : end(index + 1)])), False
        if not self.value_tag.search(text, start, end(index)):
            return last, certain
        # The value seemed to end, but its real end follows.
        while last < len(markers):
            gap = last
            while markers[gap]["opens"] is None and not text[markers[gap].end() : end(gap + 1)].strip():
                if (gap := gap + 1) == len(markers) or markers[gap]["opens"] is not None:
                    return last, certain
            position = markers[gap].end()
            tag = self.value_tag.search(text, position)
            if tag and tag["closes"] and not is_quoted(tag):
                certain = certain and bool(text[position : tag.start()].strip())
            elif markers[gap]["opens"] is None and text.startswith(("'", '"', "\\"), position):
                certain = False
            else:
                break
            last = bisect_left(markers, tag.end() if tag else len(text), key=lambda marker: marker.start())
        return last, certain

    def _depth(self, text: str) -> int:
        """How many more values `text` opens than it closes."""
        if self.value_tag:
            return sum(-1 if tag["closes"] else 1 for tag in self.value_tag.finditer(text))
        return len(re.findall(self.quote, text)) % 2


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
