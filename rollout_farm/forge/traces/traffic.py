"""Reads captured traffic, for the steps that start from it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import field_validator

from rollout_farm.forge.step import Step
from rollout_farm.forge.stored_runs import RunPath
from rollout_farm.forge.traces.redaction import Redactor
from rollout_farm.store.held_out import held_out_tasksets
from rollout_farm.store.reader import open_run
from rollout_farm.trace.messages import Message, Text
from rollout_farm.trace.trace import Trace

# What Claude Code and Codex put in the user's turn by themselves.
_INJECTED = re.compile(
    r"\s*(?:<(system-reminder|environment_context|user_instructions)>.*?</\1>"
    r"|# AGENTS\.md instructions\b.*?</INSTRUCTIONS>)",
    re.DOTALL,
)


class FromTraffic(Step):
    path: RunPath
    """The run that `rollout-farm proxy` wrote, or any other, as a folder or a URI. It may be live."""
    redact: tuple[str, ...] = ()
    """What these regular expressions match is redacted, besides the usual kinds of secret. They apply to this step
    alone.
    """

    @field_validator("redact")
    @classmethod
    def _compiles(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for number, pattern in enumerate(patterns, 1):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"pattern {number} is not a regular expression: {error}") from None
        return patterns

    def traces(self) -> Iterator[Trace]:
        """The agents' own traces, without those of judges and of held-out tasks."""
        held_out = held_out_tasksets(run := open_run(self.path))
        for outcome, trace in run.rollouts(tokens=False):
            if trace and outcome.lead and outcome.identity.taskset not in held_out:
                yield trace

    def redactor(self) -> Redactor:
        """One that has read all the traffic, as a secret may be named in one place and stand alone in another."""
        redactor = Redactor(self.redact)
        for message in (message for trace in self.traces() for message in trace.messages):
            for text in (message.text, *(call.arguments for call in message.tool_calls)):
                redactor.learn(text)
        return redactor


@dataclass(slots=True)
class Request:
    """A point where a user, or an agent that starts a subagent, had spoken last."""

    id: str
    by_agent: bool
    messages: list[Message]
    follows_up: bool
    """It rests on what the model said or did earlier."""
    reply: str = ""
    """The model's first reply to it that called no tool."""

    @property
    def system_prompt(self) -> str:
        return "\n\n".join(message.text for message in self.messages if message.role == "system")

    @property
    def turns(self) -> list[dict[str, str]]:
        """The messages without the system prompt. Neighbours of one role are joined."""
        turns: list[dict[str, str]] = []
        for message in self.messages:
            if message.role == "system" or not (text := _own_words(message)):
                continue
            if turns and turns[-1]["role"] == message.role:
                text = f"{turns.pop()['content']}\n\n{text}"
            turns.append({"role": message.role, "content": text})
        return turns


def requests_in(trace: Trace) -> list[Request]:
    replies = {node.message for node in trace.nodes if node.call is not None}
    requests: dict[int, Request] = {}
    for number, call in enumerate(trace.calls, 1):
        if call.node is None or call.kind not in ("main", "subagent"):
            continue
        *path, _ = trace.path(call.node)
        messages = [trace.messages[trace.nodes[node].message] for node in path]
        spoken = [at for at, message in enumerate(messages) if message.role == "user"]
        # A reminder that an agent adds after a tool's result is not a new request.
        last = next((at for at in reversed(spoken) if _own_words(messages[at]) or messages[at].images), None)
        if last is None:
            continue
        if path[last] not in requests:
            nodes, said = [trace.nodes[node] for node in path[: last + 1]], messages[: last + 1]
            follows_up = any(node.cause == "compaction" or node.message in replies for node in nodes)
            follows_up |= any(message.tool_calls or message.role == "tool" for message in said)
            requests[path[last]] = Request(f"{trace.id}-{number}", call.kind == "subagent", said, follows_up)
        request, reply = requests[path[last]], trace.messages[trace.nodes[call.node].message]
        request.reply = request.reply or ("" if reply.tool_calls else reply.text)
    return list(requests.values())


def _own_words(message: Message) -> str:
    texts = []
    for text in (part.text for part in message.content if isinstance(part, Text)):
        start = 0
        while injected := _INJECTED.match(text, start):
            start = injected.end()
        texts.append(text[start:].strip())
    return "\n".join(filter(None, texts))
