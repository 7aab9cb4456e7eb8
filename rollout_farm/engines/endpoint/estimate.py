"""Counts a prompt's tokens where there is no tokenizer."""

import math
from collections.abc import Sequence

import msgspec

from rollout_farm.trace.messages import Message, Tools


def estimate_tokens(messages: Sequence[Message], tools: Tools | None = None) -> int:
    """A token for every four bytes of text, four more for each message, and a thousand for each image."""
    size = len(msgspec.json.encode(tools.items)) if tools else 0
    for message in messages:
        calls = "".join(call.name + call.arguments for call in message.tool_calls)
        size += len(f"{message.reasoning}{message.text}{calls}".encode())
    return math.ceil(size / 4) + sum(4 + 1000 * len(message.images) for message in messages)
