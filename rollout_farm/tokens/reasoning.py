"""Takes a reply's reasoning apart from the rest, which is prose and calls. All text here is shielded."""

import re
from collections.abc import Callable, Iterator
from typing import Literal

from rollout_farm.tokens.formats.marked import is_quoted

Channels = Literal["harmony", "inkling"]
"""How a reply is laid out that consists of several messages, each with a header. Muse's is a kind of harmony."""

GEMMA_TAGS = ("<|channel>thought\n", "<channel|>")
THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"), GEMMA_TAGS)
CHANNEL_TAGS: dict[tuple[str, str], Channels] = {
    ("<|channel|>analysis<|message|>", "<|end|>"): "harmony",
    (" to=self<|message|>", "<|eom|>"): "harmony",
    ("<|content_thinking|>", "<|end_message|>"): "inkling",
}

_Message = tuple[Literal["reasoning", "aside", "answer", "call"], str]
_HARMONY_BREAK = re.compile(r"(<\|(?:end|eom|eot|call|return)\|>)|<\|start\|>(?:assistant)?")
_HARMONY_HEADER = re.compile(r"(?:\s*+(?:to=[\w.-]*+|<\|(?:channel|constrain)\|>\s*+\w*+(?: json)?))*+\s*+")
_INKLING_MESSAGE = re.compile(r"([^<]*+)<\|content_(\w+)\|>")


def between_tags(
    tags: tuple[str, str], opener: str, text: str, find_call: Callable[[str, int], int]
) -> tuple[str, str]:
    """The reasoning and the rest. Tags count until the first call begins, since its arguments may hold any text."""
    opening, closing = tags[0].strip(), tags[1].strip()
    opens = r"<\|channel>(?:thought)?" if tags == GEMMA_TAGS else re.escape(opening)
    inside = opener.rfind(opening) > opener.rfind(closing)
    thoughts, rest, position = [], "", 0
    call = None
    for tag in re.finditer(f"({opens})|{re.escape(closing)}", text):
        before = text[position : tag.start()]
        if inside:
            if tag[1] and before.strip():
                continue
            thoughts.append(before)
        else:
            if call is None or 0 <= call < position:
                call = find_call(text, position)
            if 0 <= call < tag.start():
                break
            # Within a line a tag is spoken of, unless it closes reasoning that the model never opened.
            if is_quoted(tag) or (before.rpartition("\n")[2].strip() if tag[1] else thoughts or opening in before):
                break
            if tag[1]:
                rest += before if before.strip() else ""
            else:
                thoughts.append(before)
        inside, position = bool(tag[1]), tag.end()
    if inside:
        return _joined([*thoughts, text[position:]]), rest
    return _joined(thoughts), rest + (text[position:].lstrip("\n") if position else text)


def from_channels(channels: Channels, opener: str, text: str) -> tuple[str, str]:
    """The reasoning and the rest. Calls keep their headers, for the tool format."""
    start, read = ("<|start|>assistant", _harmony) if channels == "harmony" else ("<|message_model|>", _inkling)
    messages = list(read(opener.rpartition(start)[2] + text if start in opener else text))
    # What gpt-oss says beside a call is for the user. Beside an answer, it would be glued to what a reward reads.
    shown = "answer" if any(kind == "answer" for kind, _ in messages) else "aside"
    made = [start + body for kind, body in messages if kind == "call"]
    thoughts = [body for kind, body in messages if kind not in (shown, "call")]
    return _joined(thoughts), "\n".join(body for kind, body in messages if kind == shown) + "".join(made)


def _joined(thoughts: list[str]) -> str:
    return "\n".join(filter(None, map(str.strip, thoughts)))


def _harmony(text: str) -> Iterator[_Message]:
    parts = _HARMONY_BREAK.split(text)
    stops = [*(found.start() for found in _HARMONY_BREAK.finditer(text)), len(text)]
    for rest, end, stop in zip(parts[::2], [*parts[1::2], None], stops, strict=True):
        while rest.strip():
            header, begun, body = rest.partition("<|message|>")
            if not begun:
                found = _HARMONY_HEADER.match(rest)
                header = found[0] if found and found[0].strip() else ""
                body = rest[len(header) :]
            body, next_channel, rest = body.partition("<|channel|>")  # The model may not have ended its message.
            rest = next_channel + rest
            recipient = found[1] if (found := re.search(r"to=([\w.-]*)", header)) else None
            channel = found[1] if (found := re.search(r"<\|channel\|>\s*(\w*)", header)) else "final"
            if recipient not in (None, "self", "user", "assistant") or (channel == "commentary" and "json" in header):
                if body.startswith("{") and re.sub(r"\\.", "", body).count('"') % 2:
                    # A string is still open, so the messages that follow are quoted in it.
                    yield "call", f"{header}<|message|>{body}{rest}{text[stop:]}"
                    return
                yield "call", f"{header}<|message|>{body}{'' if rest else end or ''}"
            elif recipient == "self" or channel not in ("final", "commentary"):
                yield "reasoning", body
            else:
                yield "answer" if channel == "final" else "aside", body


def _inkling(text: str) -> Iterator[_Message]:
    for message in re.split(r"<\|message_model\|>|(?<=<\|end_message\|>)", text):
        body = message.removesuffix("<|end_message|>")
        if not (header := _INKLING_MESSAGE.match(body)):
            if name := re.match(r"""[\w.-]++(?={\s*+["']name)""", body):
                yield "call", f"<|content_invoke_tool_json|>{message[name.end() :]}"
            elif body.strip():
                yield "answer", body
        elif header[2].startswith("invoke_tool"):
            yield "call", message
        elif said := body[header.end() :]:
            yield "reasoning" if header[2] == "thinking" else "answer", said
