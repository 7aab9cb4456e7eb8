"""Sampled ids to a message: reasoning, then prose and tool calls."""

import re
import secrets
from collections import deque
from collections.abc import Sequence

from rollout_farm.tokens.formats.base import LabelledCall, ToolFormat, UnclosedCall
from rollout_farm.tokens.formats.values import is_json
from rollout_farm.tokens.marks import GUARD, scrub, unguard
from rollout_farm.tokens.reasoning import between_tags, from_channels
from rollout_farm.tokens.traits import TemplateTraits
from rollout_farm.tokens.vocabulary import Vocabulary
from rollout_farm.trace.messages import Message, ToolCall, Tools

_UNKNOWN_NAME = "unknown"
"""For a call whose name cannot be read: clients reject an empty one, but answer an unknown one with an error."""
_LABEL = "[0-9A-Za-z]{1,9}"
_LABELLED_ID = re.compile(f"call_[0-9a-f]{{24}}_({_LABEL})")
_MOST_STARTS = 64


def read_reply(
    vocabulary: Vocabulary,
    traits: TemplateTraits,
    opener: Sequence[int],
    ids: Sequence[int],
    tools: Tools,
    stop: Sequence[str],
    *,
    finished: bool = False,
) -> Message:
    """The message that the sampled `ids` spell. They come without their end token, if they were `finished` by one."""
    opened = vocabulary.decode_shielded(opener) if traits.thinking_tags else ""
    return read_text(vocabulary, traits, opened, vocabulary.decode_shielded(ids), tools, stop, finished=finished)


def read_text(
    vocabulary: Vocabulary,
    traits: TemplateTraits,
    opener: str,
    text: str,
    tools: Tools,
    stop: Sequence[str] = (),
    *,
    finished: bool = False,
) -> Message:
    """As `read_reply`, from shielded text."""
    tool_format = traits.tool_format if tools else None
    reasoning = ""
    if traits.channels:
        reasoning, text = from_channels(traits.channels, opener, text)
    elif traits.thinking_tags:
        find_call = tool_format.find if tool_format else lambda text, start: -1
        reasoning, text = between_tags(traits.thinking_tags, opener, text, find_call)
        if tool_format and not text.strip():
            start = _start_of_last_calls(reasoning, tool_format, tools)
            reasoning, text = reasoning[:start], reasoning[start:] or text
    whole, text = text, _cut(text, stop)
    prose, written = tool_format.read(text, tools) if tool_format else (text, ())
    if finished and text == whole:
        written = [call.closed() if isinstance(call, UnclosedCall) else call for call in written]
    return Message.of(
        "assistant",
        vocabulary.prose(prose.strip() if written else text),
        reasoning=vocabulary.prose(reasoning).strip(),
        tool_calls=tuple(map(_tool_call, written)),
    )


def label_of(call_id: str) -> str:
    """The id that the model itself gave a call. It travels in ours, which is all that a client sends back."""
    return found[1] if (found := _LABELLED_ID.fullmatch(call_id)) else ""


def _tool_call(written: tuple[str, str]) -> ToolCall:
    name, arguments = (scrub(unguard(text)) for text in written)
    label = f"_{written.label}" if isinstance(written, LabelledCall) and re.fullmatch(_LABEL, written.label) else ""
    return ToolCall(f"call_{secrets.token_hex(12)}{label}", name or _UNKNOWN_NAME, arguments)


def _start_of_last_calls(reasoning: str, tool_format: ToolFormat, tools: Tools) -> int:
    """Calls that a reply ends with are meant, though its reasoning was not closed first. Earlier ones are drafts."""
    starts: deque[int] = deque(maxlen=_MOST_STARTS)
    while (start := tool_format.find(reasoning, starts[-1] + 1 if starts else 0)) >= 0:
        starts.append(start)
    names = {tool.name for tool in tools.items}
    for start in starts:
        prose, calls = tool_format.read(reasoning[start:], tools)
        # After a marker that is only spoken of, the next word would pass for a name.
        if calls and not prose.strip() and all(name in names or (name and is_json(text)) for name, text in calls):
            return start
    return len(reasoning)


def _cut(shielded: str, stop: Sequence[str]) -> str:
    """The text up to the first stop string. As with hosted APIs, one in the reasoning does not count."""
    plain = unguard(shielded)
    end = min((plain.find(string) for string in stop if string and string in plain), default=None)
    if end is None:
        return shielded
    guard = -1
    while 0 <= (guard := shielded.find(GUARD, guard + 1)) < end:
        end += 1
    return shielded[:end]
