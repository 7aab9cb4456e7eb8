"""From a reply to a `generateContent` response, whole or as a stream of one."""

import msgspec

from rollout_farm.dialects.base import Reply, Request, StreamWriter
from rollout_farm.dialects.gemini.contents import model_parts
from rollout_farm.dialects.interactions.reply import google_error
from rollout_farm.dialects.reading import Json
from rollout_farm.dialects.refusals import STATUS
from rollout_farm.dialects.writing import data_event
from rollout_farm.errors import ApiError

_STATUS_NAMES = {401: "UNAUTHENTICATED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}
_FINISH_REASONS = {"length": "MAX_TOKENS", "refusal": "SAFETY"}


def gemini_error(error: ApiError) -> Json:
    code, message = STATUS[error.kind], google_error(error)["error"]["message"]
    return {"error": {"code": code, "message": message, "status": _STATUS_NAMES.get(code, "INVALID_ARGUMENT")}}


def whole_response(request: Request, id: str, reply: Reply) -> Json:
    content, usage = {"role": "model", "parts": model_parts(reply.message)}, reply.usage
    return {
        "candidates": [{"content": content, "finishReason": _FINISH_REASONS.get(reply.finish, "STOP"), "index": 0}],
        # Clients add thought tokens to the candidate's, among which we have counted them.
        "usageMetadata": {
            "promptTokenCount": usage.input_tokens,
            "cachedContentTokenCount": usage.cached_tokens,
            "candidatesTokenCount": usage.output_tokens,
            "totalTokenCount": usage.input_tokens + usage.output_tokens,
        },
        "modelVersion": request.model,
        "responseId": id,
    }


class GeminiStream(StreamWriter):
    """Google's Python SDK takes a comment for an error, and drops from a chat any reply that had an empty chunk."""

    filler = b"\n"

    def open(self) -> bytes:
        return self.filler

    def heartbeat(self) -> bytes:
        return self.filler

    def reply(self, reply: Reply) -> bytes:
        return data_event(whole_response(self._request, self._id, reply))

    def error(self, error: ApiError) -> bytes:
        # Not an event: Google's SDK for JavaScript sees an error only in bare JSON.
        return msgspec.json.encode(gemini_error(error)) + b"\n"
