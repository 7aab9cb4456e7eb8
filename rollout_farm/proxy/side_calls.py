"""Finds the side calls that no header announces. The evidence may come before such a call, during it or after it."""

import re

from rollout_farm.dialects.base import Request
from rollout_farm.trace.calls import Call
from rollout_farm.trace.trace import Trace

# As OpenCode, Crush, Claude Code and Hermes Agent put it, at the start of a system prompt.
_ASKS_FOR_TITLE = re.compile(r"title generator|\b(generate|write|create) an? [\w ,-]{0,40}\btitle\b", re.IGNORECASE)
_START_OF_PROMPT = 300


class SideCalls:
    """A call under another name than `model` is one, once that name is used. So is a call for a title, once the
    agent offers the model tools: without that, titles may be the task.
    """

    def __init__(self, trace: Trace, model: str | None) -> None:
        self._trace, self._model = trace, model
        self._used_name = self._offered_tools = False
        self._under_other_names: list[Call] = []
        self._for_titles: list[Call] = []

    def note(self, call: Call, request: Request) -> None:
        if request.model == self._model:
            self._used_name = True
        elif self._model is not None:
            self._under_other_names.append(call)
        if request.tools:
            self._offered_tools = True
        elif (first := request.messages[0]).role == "system" and _ASKS_FOR_TITLE.search(
            first.text, 0, _START_OF_PROMPT
        ):
            self._for_titles.append(call)
        for proven, calls in (self._used_name, self._under_other_names), (self._offered_tools, self._for_titles):
            while proven and calls:
                self._set_aside(calls.pop())

    def _set_aside(self, call: Call) -> None:
        call.kind = "side"
        if call.node is not None and (node := self._trace.nodes[call.node]).excluded in (None, "undelivered"):
            node.excluded = "side_call"
