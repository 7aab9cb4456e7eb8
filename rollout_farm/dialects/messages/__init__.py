"""Anthropic Messages."""

import msgspec

from rollout_farm.dialects.base import Dialect, Reply, Request, StreamWriter
from rollout_farm.dialects.messages.reply import MessagesStream, whole_message
from rollout_farm.dialects.messages.request import NAME, Parser
from rollout_farm.dialects.messages.upstream import MessagesUpstream
from rollout_farm.dialects.refusals import STATUS, anthropic_error
from rollout_farm.dialects.writing import new_id
from rollout_farm.errors import ApiError

__all__ = ["Messages"]


class Messages(Dialect):
    name = NAME
    route = "/v1/messages"
    count_route = "/v1/messages/count_tokens"
    upstream = MessagesUpstream

    def __init__(self) -> None:
        self._parser = Parser()

    def parse(self, body: bytes) -> Request:
        return self._parser.parse(body)

    def new_id(self) -> str:
        return new_id("msg")

    def reply_body(self, request: Request, id: str, reply: Reply) -> bytes:
        return msgspec.json.encode(whole_message(request, id, reply))

    def stream(self, request: Request, id: str) -> StreamWriter:
        return MessagesStream(request, id)

    @classmethod
    def error_body(cls, error: ApiError) -> tuple[int, bytes]:
        return STATUS[error.kind], msgspec.json.encode({"type": "error", "error": anthropic_error(error)})
