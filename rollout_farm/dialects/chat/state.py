"""What providers add to a Chat reply and want back on later turns. A message keeps it, as JSON, in its `signature`."""

import msgspec

from rollout_farm.dialects import arguments
from rollout_farm.dialects.reading import Json, shallow

# Gemini's thought signatures, OpenRouter's reasoning blocks, and LiteLLM's names for Anthropic's and Gemini's.
ON_MESSAGE = ("extra_content", "reasoning_details", "thinking_blocks")
ON_CALL = ("extra_content", "provider_specific_fields")


def read_state(item: Json) -> str:
    """The signature of an assistant message whose calls are known to be objects."""
    state, calls = _picked(item, ON_MESSAGE), item.get("tool_calls") or ()
    if any(on_calls := [_picked(call, ON_CALL) for call in calls]):
        state["tool_calls"] = on_calls
    if not state:
        return ""
    # A call may get another id on its way to the harness, so a block that names one names its place.
    _rename(state, {call.get("id"): n for n, call in enumerate(calls) if isinstance(call.get("id"), str)})
    return msgspec.json.encode(shallow(state)).decode()


def with_state(item: Json, signature: str) -> Json:
    """`item`, a written assistant message, with each field back in its place. Other dialects' signatures have none."""
    if not signature or not (state := arguments.parsed(signature)):
        return item
    calls, on_calls = item.get("tool_calls", ()), state.get("tool_calls")
    for call, fields in zip(calls, on_calls if isinstance(on_calls, list) else (), strict=False):
        call |= _picked(fields, ON_CALL) if isinstance(fields, dict) else {}
    _rename(state, {n: call["id"] for n, call in enumerate(calls)})
    return item | _picked(state, ON_MESSAGE)


def add_state(state: Json, key: str, delta: object) -> None:
    """Adds a stream's delta of one field. The text of a reasoning block comes in pieces, and its signature last."""
    if not isinstance(delta, list):
        state |= {key: delta} if delta else {}
        return
    blocks = state[key] = state[key] if isinstance(state.get(key), list) else []
    for piece in (piece for piece in delta if isinstance(piece, dict)):
        last = blocks[-1] if blocks else {"signature": True}
        same = all(last.get(name) == piece.get(name) for name in ("type", "index"))
        if not same or last.get("signature") or "data" in piece:
            blocks.append(piece)
            continue
        for name, value in piece.items():
            if name in ("text", "summary", "thinking") and isinstance(value, str):
                last[name] = f"{last.get(name) or ''}{value}"
            elif value:
                last[name] = value


def _picked(source: Json, keys: tuple[str, ...]) -> Json:
    return {key: source[key] for key in keys if source.get(key)}


def _rename(state: Json, ids: dict[object, object]) -> None:
    if isinstance(blocks := state.get("reasoning_details"), list):
        state["reasoning_details"] = [
            block | {"id": ids.get(block["id"], block["id"])}
            if isinstance(block, dict) and isinstance(block.get("id"), str | int)
            else block
            for block in blocks
        ]
