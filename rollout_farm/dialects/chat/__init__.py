"""OpenAI Chat Completions."""

import msgspec

from rollout_farm.dialects.base import Dialect, Reply, Request, StreamWriter
from rollout_farm.dialects.chat.reply import ChatStream, completion
from rollout_farm.dialects.chat.request import NAME, Parser
from rollout_farm.dialects.chat.upstream import ChatUpstream
from rollout_farm.dialects.refusals import STATUS, openai_error
from rollout_farm.dialects.writing import new_id
from rollout_farm.errors import ApiError

__all__ = ["Chat"]


class Chat(Dialect):
    name = NAME
    route = "/v1/chat/completions"
    upstream = ChatUpstream

    def __init__(self) -> None:
        self._parser = Parser()

    def parse(self, body: bytes) -> Request:
        return self._parser.parse(body)

    def new_id(self) -> str:
        return new_id("chatcmpl")

    def reply_body(self, request: Request, id: str, reply: Reply) -> bytes:
        return msgspec.json.encode(completion(request, id, reply))

    def stream(self, request: Request, id: str) -> StreamWriter:
        return ChatStream(request, id)

    @classmethod
    def error_body(cls, error: ApiError) -> tuple[int, bytes]:
        return STATUS[error.kind], msgspec.json.encode({"error": openai_error(error)})
