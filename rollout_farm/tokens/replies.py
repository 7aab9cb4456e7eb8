"""Sampled ids to a message: reasoning, then prose and tool calls."""

import re
import secrets
from collections.abc import Sequence

from rollout_farm.tokens.marks import GUARD, scrub, unguard
from rollout_farm.tokens.traits import TemplateTraits
from rollout_farm.tokens.vocabulary import Vocabulary
from rollout_farm.trace.messages import Message, ToolCall, Tools

_UNKNOWN_NAME = "unknown"
"""For a call whose name cannot be read: clients reject an empty one, but answer an unknown one with an error."""
_GEMMA_CHANNEL = ("<|channel>", "<channel|>")
_HARMONY_MESSAGE = re.compile(r"<\|channel\|>\s*(\w*).*?(?:<\|message\|>(.*?))?(?:<\|end\|>|\Z)", re.DOTALL)


def read_reply(
    vocabulary: Vocabulary,
    traits: TemplateTraits,
    opener: Sequence[int],
    ids: Sequence[int],
    tools: Tools,
    stop: Sequence[str],
) -> Message:
    """The message that the sampled `ids` spell. They come without their end token."""
    text, reasoning = _cut(vocabulary.decode_shielded(ids), stop), ""
    if traits.thinking_tags:
        reasoning, text = _between(traits.thinking_tags, vocabulary.decode_shielded(opener), text)
    elif _GEMMA_CHANNEL[0] in vocabulary.controls:
        opened = vocabulary.decode_shielded(opener).rstrip().removesuffix("thought")
        reasoning, text = _between(_GEMMA_CHANNEL, opened, text)
        reasoning = reasoning.removeprefix("thought")
    elif "<|channel|>" in vocabulary.controls and (messages := _HARMONY_MESSAGE.findall(text)):
        # gpt-oss writes several messages, of which only those on the channel "final" are its answer.
        reasoning = "\n".join(body for channel, body in messages if channel != "final")
        text = "\n".join(body for channel, body in messages if channel == "final")
    calls: tuple[ToolCall, ...] = ()
    if tools and traits.tool_format:
        prose, written = traits.tool_format.read(text, tools)
        text = prose.strip() if written else text
        calls = tuple(
            ToolCall(f"call_{secrets.token_hex(12)}", scrub(unguard(name)) or _UNKNOWN_NAME, scrub(unguard(arguments)))
            for name, arguments in written
        )
    return Message.of(
        "assistant", vocabulary.prose(text), reasoning=vocabulary.prose(reasoning).strip(), tool_calls=calls
    )


def _between(tags: tuple[str, str], opener: str, text: str) -> tuple[str, str]:
    """The reasoning that a reply begins with, and the rest."""
    opening, closing = tags
    if not (opener.rstrip().endswith(opening) or text.lstrip().startswith(opening)):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
    return reasoning, rest.lstrip("\n")


def _cut(shielded: str, stop: Sequence[str]) -> str:
    """The text up to the first stop string, wherever it is: the engine stopped there too."""
    plain = unguard(shielded)
    end = min((plain.find(string) for string in stop if string and string in plain), default=None)
    if end is None:
        return shielded
    guard = -1
    while 0 <= (guard := shielded.find(GUARD, guard + 1)) < end:
        end += 1
    return shielded[:end]
