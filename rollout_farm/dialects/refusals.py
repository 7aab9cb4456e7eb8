"""Error bodies: the ones that harnesses recognise, and what a provider's mean."""

import re
from collections.abc import Collection
from typing import Any

from rollout_farm.dialects.reading import Json, decode
from rollout_farm.errors import ApiError, ApiErrorKind
from rollout_farm.trace.messages import Message

STATUS: dict[ApiErrorKind, int] = {
    "invalid": 400,
    "overflow": 400,
    "unauthorized": 401,
    "not_found": 404,
    "too_large": 413,
    "rate_limited": 429,
    "unavailable": 503,
}
_OPENAI: dict[ApiErrorKind, tuple[str, str | None]] = {
    "invalid": ("invalid_request_error", None),
    "overflow": ("invalid_request_error", "context_length_exceeded"),
    "unauthorized": ("invalid_request_error", "invalid_api_key"),
    "not_found": ("invalid_request_error", "not_found"),
    "too_large": ("invalid_request_error", "request_too_large"),
    "rate_limited": ("rate_limit_error", "rate_limit_exceeded"),
    "unavailable": ("server_error", "server_error"),
}
_ANTHROPIC: dict[ApiErrorKind, str] = {
    "invalid": "invalid_request_error",
    "overflow": "invalid_request_error",
    "unauthorized": "authentication_error",
    "not_found": "not_found_error",
    "too_large": "request_too_large",
    "rate_limited": "rate_limit_error",
    "unavailable": "api_error",
}
_KINDS: dict[int, ApiErrorKind] = {
    400: "invalid",
    401: "unauthorized",
    402: "unauthorized",
    403: "invalid",
    404: "not_found",
    405: "not_found",
    413: "too_large",
    422: "invalid",
    429: "rate_limited",
}
# As OpenAI, Anthropic, vLLM, SGLang, llama.cpp and Gemini put it.
_OVERFLOW = re.compile(
    r"context_length_exceeded|maximum context length|prompt is too long|maximum model length|max_model_len"
    r"|(exceeds?|longer than) (the )?(model's |available )?context"
    r"|context length is only|input token count.{0,20} exceeds",
    re.IGNORECASE,
)
# A failed response has a code for each thing that can be wrong with an image.
_INVALID = re.compile(r"400|invalid_request_error|invalid_prompt|(\w{1,20}_)?image(_\w{1,30})?")
# These come as a 400. Only the start of a message counts, as the rest may quote the agent.
_ACCOUNT = re.compile(
    r"Your credit balance is too low|You have reached your specified (workspace )?API usage limits"
    r"|API key (not valid|expired)|Please pass a valid API key",
    re.IGNORECASE,
)
_ACCOUNT_CODES = ("insufficient_quota", "billing_not_active", "billing_hard_limit_reached", "billing_error")
_FILTER_CODES = ("content_filter", "content_policy_violation", "invalid_prompt", "data_inspection_failed")
_GATEWAYS_FAULT = "Provider returned error"
"""OpenRouter's message, under whatever status the provider behind it gave."""


class Provoked(ApiError):
    """There is evidence that the agent brought this refusal on itself."""


class Forbidden(ApiError):
    """A 403: either the key is not allowed, or a firewall dislikes the text."""


def is_overflow(message: str) -> bool:
    return bool(_OVERFLOW.search(message))


def openai_error(error: ApiError) -> Json:
    kind, code = _OPENAI[error.kind]
    message = error.message
    # Codex reads the code; Kimi and LiteLLM look for these words.
    if error.kind == "overflow" and "This model's maximum context length is" not in message:
        message = f"This model's maximum context length is exceeded: {message}"
    if error.param == "previous_response_id" and message.endswith("not found."):
        code = "previous_response_not_found"
    return {"error": {"message": message, "type": kind, "param": error.param, "code": code}}


def anthropic_error(error: ApiError) -> Json:
    message = error.message
    # Claude Code compacts on the opening words; Kimi also wants "maximum" after them.
    if error.kind == "overflow" and not re.match("prompt is too long.*maximum", message):
        message = f"prompt is too long for the maximum context length: {message}"
    return {"type": "error", "error": {"type": _ANTHROPIC[error.kind], "message": message}}


def read_refusal(status: int, body: bytes) -> ApiError:
    """Providers' error bodies vary more by server than by dialect, so one reader takes them all."""
    try:
        # Google puts some of its errors in a list of one.
        found = decode(body.strip().removeprefix(b"[").removesuffix(b"]"), Json)
    except ApiError:
        found = {}
    error = found.get("error") or found.get("detail") or found or body.decode(errors="replace")
    refusal = _classify(_KINDS.get(status, "unavailable"), error)
    bare = status == 403 and refusal.kind == "invalid" and not isinstance(refusal, Provoked)
    return Forbidden("invalid", refusal.message) if bare else refusal


def read_error_event(error: Any) -> ApiError:
    """An error that came under status 200, in a stream or in place of a reply."""
    labels = (error.get("type"), error.get("code")) if isinstance(error, dict) else ()
    invalid = any(_INVALID.fullmatch(str(label)) for label in labels if isinstance(label, str | int))
    return _classify("invalid" if invalid else "unavailable", error)


def _classify(kind: ApiErrorKind, error: Any) -> ApiError:
    fields = error if isinstance(error, dict) else {}
    message = str(fields.get("message") or error or "no reason given")
    code, param = fields.get("code"), fields.get("param")
    param = param if isinstance(param, str) else None
    details = found if isinstance(found := fields.get("metadata"), dict) else {}
    from_gateway = message == _GATEWAYS_FAULT
    if from_gateway and (behind := details.get("raw")):
        message = f"{message}: {behind}"
    if kind in ("invalid", "too_large", "unavailable") and _OVERFLOW.search(f"{code} {message}"):
        kind = "overflow"
    elif code in _ACCOUNT_CODES or fields.get("type") in _ACCOUNT_CODES or _ACCOUNT.match(message):
        kind = "unauthorized"
    elif code in _FILTER_CODES or "flagged_input" in details:
        return Provoked("invalid", message, param)
    elif from_gateway and kind == "invalid":
        kind = "unavailable"
    return ApiError(kind, message, param)


def require_answer(message: Message, reason: object, known: Collection[str]) -> None:
    """An empty reply is the model's only if the provider says why it ended, in words that we know."""
    if not (message.content or message.tool_calls or (isinstance(reason, str) and reason.lower() in known)):
        raise ApiError("unavailable", f"the reply is empty, and ended for the unknown reason {reason!r:.60}")
