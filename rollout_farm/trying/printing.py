"""Prints a rollout. Only our own headings start at the margin, so that no model's text can pass for one."""

import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType

import msgspec

from rollout_farm.engines.settings import Model
from rollout_farm.errors import FarmError, first_of
from rollout_farm.proxy.answerers import renderer_for
from rollout_farm.proxy.recording import Recording
from rollout_farm.tasksets.base import GROUP_NOTE
from rollout_farm.terminal import printable
from rollout_farm.trace.messages import Image, Message, Text
from rollout_farm.trace.outcome import Outcome, every_agent
from rollout_farm.trace.secrets import Secrets
from rollout_farm.trace.trace import Trace

_PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(traceback.__file__).parent


class Printer:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._tracebacks: list[str] = []

    def section(self, heading: str, body: str = "") -> None:
        lines = printable(self._secrets.mask(body)).splitlines()
        heading = " ".join(printable(self._secrets.mask(heading)).splitlines())
        sys.stdout.write("".join([f"{heading}\n", *(f"    {line}".rstrip() + "\n" for line in lines)]))
        sys.stdout.flush()

    def messages(self, recording: Recording, messages: Sequence[Message]) -> None:
        agent = recording.identity.agent
        prefix = "" if agent == "main" else f"{agent}: "
        for message in messages:
            if message.reasoning:
                self.section(f"[{prefix}reasoning]", message.reasoning)
            if message.content or not message.tool_calls:
                self.section(f"[{prefix}{message.role}]", _text_of(message))
            for call in message.tool_calls:
                self.section(f"[{prefix}tool call]", f"{call.name} {call.arguments}")

    def exception(self, error: BaseException) -> None:
        """From the first frame of the user's. Grading is tried twice, but its traceback is printed once."""
        if isinstance(error := first_of(error), FarmError):
            return
        entry = error.__traceback__
        while entry and _is_ours(entry):
            entry = entry.tb_next
        text = "".join(traceback.format_exception(type(error), error, entry or error.__traceback__))
        if self._tracebacks[-1:] != [text]:
            self._tracebacks.append(text)
            self.section("[exception]", text)

    def prompt(self, agent: str, trace: Trace, model: Model | None) -> None:
        """That of the agent's last call, which holds the turns before it."""
        node = next(
            (call.node for call in reversed(trace.calls) if call.kind == "main" and call.node is not None), None
        )
        if node is None or model is None:
            return
        *before, reply = nodes = [trace.nodes[index] for index in trace.path(node)]
        if model.yields_tokens:
            ids = [id for each in before if each.tokens for id in each.tokens.ids]
            ids += reply.tokens.ids[: reply.tokens.body_start] if reply.tokens else ()
            self.section(f"[last prompt of {agent}: {len(ids):,} tokens]", renderer_for(model).decode(ids))
        else:
            tools = () if nodes[0].tools is None else trace.tool_lists[nodes[0].tools].items
            request = {"tools": tools, "messages": [trace.messages[each.message] for each in before]}
            text = msgspec.json.format(msgspec.json.encode(request)).decode()
            self.section(f"[last prompt of {agent}, which the endpoint renders itself]", text)

    def outcome(self, lead: Outcome, graded: bool) -> None:
        for outcome in every_agent([lead]):
            prefix = "" if outcome.identity.agent == "main" else f"{outcome.identity.agent}: "
            for name, log in outcome.logs.items():
                if name != GROUP_NOTE and not self._was_printed(log):
                    self.section(f"[{prefix}log {name}]", log)
            for mishap in outcome.mishaps:
                if mishap.kind != "floor":
                    body = "" if self._was_printed(mishap.traceback) else mishap.traceback
                    self.section(f"[{prefix}{mishap.kind}] {mishap.cause}", body)
            for verdict in outcome.verdicts:
                self.section(f"[{prefix}{verdict.judge}: {verdict.value:g}]", f"{verdict.question}\n{verdict.reason}")
            for kind, values in (("reward", {} if outcome.floored else outcome.rewards), ("metric", outcome.metrics)):
                for name, value in values.items():
                    self.section(f"{prefix}{kind} {name} = {value:g}")
        if graded:
            total = "no rewards" if lead.reward is None else f"total reward {lead.reward:g}"
            self.section(f"{total} (stop: {lead.stop})")
        for outcome in () if graded else every_agent([lead]):
            if outcome.status == "failed" and outcome.lead:
                self.section("not graded", outcome.error or "")
            elif outcome.floored:
                why = next(mishap.traceback for mishap in outcome.mishaps if mishap.kind == "floor")
                self.section("not graded", outcome.blame.evidence if outcome.blame else why)

    def _was_printed(self, text: str) -> bool:
        """Whether `text` ends as one of the tracebacks did."""
        return any(text.splitlines()[-2:] == earlier.splitlines()[-2:] for earlier in self._tracebacks)


def _text_of(message: Message) -> str:
    return "\n".join(
        part.text if isinstance(part, Text) else "(an image)" if isinstance(part, Image) else part.json
        for part in message.content
    )


def _is_ours(entry: TracebackType) -> bool:
    file = Path(entry.tb_frame.f_code.co_filename)
    return file.is_relative_to(_PACKAGE) or (
        file.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in file.parts
    )
