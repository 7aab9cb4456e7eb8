"""OpenAI Responses."""

import msgspec

from rollout_farm.dialects.base import Dialect, Reply, Request, StreamWriter
from rollout_farm.dialects.refusals import STATUS, openai_error
from rollout_farm.dialects.responses.items import NAME
from rollout_farm.dialects.responses.reply import ResponsesStream, finished_response
from rollout_farm.dialects.responses.request import Parser
from rollout_farm.dialects.responses.upstream import ResponsesUpstream
from rollout_farm.dialects.writing import new_id
from rollout_farm.errors import ApiError

__all__ = ["Responses"]


class Responses(Dialect):
    name = NAME
    route = "/v1/responses"
    count_route = "/v1/responses/input_tokens"
    upstream = ResponsesUpstream

    def __init__(self) -> None:
        self._parser = Parser()

    def parse(self, body: bytes) -> Request:
        return self._parser.parse(body)

    def remember(self, request: Request, id: str, reply: Reply) -> None:
        self._parser.remember(request, id, reply.message)

    def new_id(self) -> str:
        return new_id("resp")

    def reply_body(self, request: Request, id: str, reply: Reply) -> bytes:
        return msgspec.json.encode(finished_response(request, id, reply))

    def stream(self, request: Request, id: str) -> StreamWriter:
        return ResponsesStream(request, id)

    @classmethod
    def error_body(cls, error: ApiError) -> tuple[int, bytes]:
        return STATUS[error.kind], msgspec.json.encode({"error": openai_error(error)})

    def count_body(self, tokens: int) -> bytes:
        return msgspec.json.encode({"object": "response.input_tokens", "input_tokens": tokens})
