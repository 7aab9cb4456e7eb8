"""One call to a model behind the proxy, through its maker's SDK. No environment variable affects it."""

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollout_farm.dialects.refusals import read_refusal
from rollout_farm.errors import Failure, describe
from rollout_farm.trace.access import ModelAccess

# The SDKs add keys, account ids and whole headers from environment variables, whatever their arguments say.
_KEY_HEADER = "x-rollout-farm-key"
_HEADERS = frozenset({"accept", "anthropic-version", "authorization", "content-length", "content-type", "host"})
_clients: dict[bool, Any] = {}
_making = threading.Lock()


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    cut_short: bool
    filtered: bool
    input_tokens: int
    output_tokens: int


async def complete(
    access: ModelAccess, system: str, turns: Sequence[str], max_tokens: int, temperature: float | None
) -> Completion:
    """`turns` alternate between the user and the model. Raises ApiError if the proxy refuses the call."""
    speaks_messages = access.dialect == "messages"
    # Importing an SDK takes a second, for which every other rollout in this loop would stand still.
    sdk, shared = _clients.get(speaks_messages) or await asyncio.to_thread(_client, speaks_messages)
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    options = {
        "model": access.name,
        "max_tokens": max_tokens,
        "extra_body": {} if temperature is None else {"temperature": temperature},
        "extra_headers": {_KEY_HEADER: access.key},
    }
    try:
        if speaks_messages:
            client = shared.with_options(base_url=access.url)
            return _of_messages(await client.messages.create(system=system, messages=messages, **options))
        client = shared.with_options(base_url=f"{access.url}/v1")
        messages.insert(0, {"role": "system", "content": system})
        return _of_chat(await client.chat.completions.create(messages=messages, **options))
    except sdk.APIStatusError as error:
        raise read_refusal(error.status_code, error.response.content) from error
    except sdk.APIError as error:
        raise Failure("proxy", f"a call to {access.name} got no answer: {describe(error)}") from error


def _of_messages(reply: Any) -> Completion:
    usage = reply.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    text = "\n".join(block.text for block in reply.content if block.type == "text")
    cut_short = reply.stop_reason in ("max_tokens", "model_context_window_exceeded")
    return Completion(text, cut_short, reply.stop_reason == "refusal", usage.input_tokens + cached, usage.output_tokens)


def _of_chat(reply: Any) -> Completion:
    choice, usage = reply.choices[0], reply.usage
    tokens = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
    finish = choice.finish_reason
    return Completion(choice.message.content or "", finish == "length", finish == "content_filter", *tokens)


def _client(speaks_messages: bool) -> Any:
    """An SDK and this process's client of it. The proxy retries each call and bounds it by `model.timeout`."""
    import httpx2

    with _making:
        if speaks_messages not in _clients:
            # With no idle connection, there is nothing to close, and nothing that belongs to one event loop.
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
            http = httpx2.AsyncClient(trust_env=False, limits=limits, event_hooks={"request": [_strip]})
            options: dict[str, Any] = {"base_url": "http://127.0.0.1", "max_retries": 0, "timeout": None}
            if speaks_messages:
                import anthropic

                claude = anthropic.AsyncAnthropic(auth_token="unset", http_client=http, open_telemetry=False, **options)
                _ = claude.messages  # It is imported at its first use.
                _clients[True] = anthropic, claude
            else:
                import openai

                gpt = openai.AsyncOpenAI(api_key="unset", http_client=http, **options)
                _ = gpt.chat.completions
                _clients[False] = openai, gpt
        return _clients[speaks_messages]


async def _strip(request: Any) -> None:
    # Set here, since older SDKs would send an `authorization` from the environment beside ours.
    request.headers["authorization"] = f"Bearer {request.headers[_KEY_HEADER]}"
    for name in set(request.headers) - _HEADERS:
        del request.headers[name]
