"""What a request's headers say about its place in the agent's work."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from rollout_farm.trace.calls import CallKind

_OUR_KINDS: dict[str, CallKind] = {"main": "main", "compaction": "compaction", "subagent": "subagent", "side": "side"}
_CLAUDE_CODE_KINDS: dict[str, CallKind] = {
    "main": "main",
    "compaction": "compaction",
    "subagent": "subagent",
    "workflow": "subagent",
}
_LONGEST_THREAD = 128


@dataclass(frozen=True, slots=True)
class Hint:
    kind: CallKind = "main"
    thread: str = ""
    """Tells concurrent conversations of one rollout apart. The main agent's is empty."""
    retry: bool = False
    """Whether the client says that it has sent this request before."""


class _CodexTurn(msgspec.Struct):
    request_kind: str = "turn"


def read_hint(headers: Mapping[str, str]) -> Hint:
    """Any program may say `x-rollout-farm-call` and `x-rollout-farm-thread`. An unreadable header is ignored."""
    said = {name.lower(): value.strip() for name, value in headers.items()}
    kind, thread = _from_claude_code(said) or _from_codex(said)
    thread = said.get("x-rollout-farm-thread", thread)
    kind = _OUR_KINDS.get(said.get("x-rollout-farm-call", "").lower(), kind)
    if kind == "main" and thread:
        kind = "subagent"
    if kind == "subagent" and not thread:
        thread = "subagent"
    count = said.get("x-stainless-retry-count", "")
    retry = count.isascii() and count.isdigit() and count.strip("0") != ""
    # Headers that are not UTF-8 arrive with lone surrogates, which nothing downstream can store.
    return Hint(kind, thread[:_LONGEST_THREAD].encode(errors="replace").decode(), retry)


def _from_claude_code(said: Mapping[str, str]) -> tuple[CallKind, str] | None:
    request_class, agent = said.get("x-claude-code-request-class"), said.get("x-claude-code-agent-id", "")
    if not request_class and not agent:
        return None
    return _CLAUDE_CODE_KINDS.get(request_class or "subagent", "side"), agent


def _from_codex(said: Mapping[str, str]) -> tuple[CallKind, str]:
    request_kind = "turn"
    if metadata := said.get("x-codex-turn-metadata"):
        try:
            request_kind = msgspec.json.decode(metadata, type=_CodexTurn).request_kind
        except (ValueError, RecursionError):
            request_kind = "turn"
    # Codex also runs chores of its own as "subagents".
    role = said.get("x-openai-subagent", "")
    spawned = role not in ("", "compact") or "x-codex-parent-thread-id" in said
    thread = (said.get("thread-id") or "subagent") if spawned else ""
    if request_kind == "compaction" or role == "compact":
        return "compaction", thread
    if request_kind != "turn" or role in ("guardian", "memory_consolidation"):
        return "side", thread
    return ("subagent" if spawned else "main"), thread
