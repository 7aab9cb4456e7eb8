"""The interface of a dialect. It has two faces: `Dialect` serves a harness, and `Upstream` calls a hosted API."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import msgspec

from rollout_farm.dialects.history import Abridged
from rollout_farm.dialects.reading import Json
from rollout_farm.dialects.refusals import STATUS, read_refusal
from rollout_farm.dialects.writing import COMMENT, new_id
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Finish, SamplingParams, Thinking, Usage
from rollout_farm.trace.messages import Message, Tools


class Request(msgspec.Struct, kw_only=True):
    dialect: str
    body: bytes
    """As it arrived."""
    abridged: Abridged | None = None
    model: str
    messages: list[Message]
    """The whole history, system prompt included, with no per-request noise left in it."""
    tools: Tools = Tools()
    hosted_tools: tuple[str, ...] = ()
    """The types of the declared tools that a provider would run itself, such as web search."""
    sampling: SamplingParams = SamplingParams()
    stream: bool = False
    stop: tuple[str, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    """With "required": the one tool that must be called."""
    response_format: dict[str, Any] | None = None
    """A JSON Schema for the reply; empty for any JSON object."""
    prefill: bool = False
    """Whether the last message is the start of the reply, which the model is to continue."""
    thinking: Thinking = Thinking()
    other_options: dict[str, str] = {}
    """Those that may bear on the reply and have no field here, as in `Call.overruled`. Only a relay honours them."""
    quirks: Any = None
    """Whatever else the dialect needs in order to answer this request. Nobody else reads it."""


class Reply(msgspec.Struct, frozen=True):
    message: Message
    finish: Finish
    usage: Usage
    stop_string: str | None = None
    """Which of the request's `stop` strings ended it."""
    paused: bool = False
    """Anthropic's `pause_turn`: the harness is to send the reply back, so that the model goes on."""
    phases: dict[str, str] = {}
    """By text: whether OpenAI labels it as commentary or as the answer. It wants the label back on later turns."""


class Dialect(ABC):
    """One instance serves one trace, and remembers its earlier requests, so that a turn costs only what is new."""

    name: ClassVar[str]
    route: ClassVar[str]
    """Such as "/v1/chat/completions"."""
    other_routes: ClassVar[tuple[str, ...]] = ()
    """Further spellings of `route`."""
    count_route: ClassVar[str | None] = None
    """Where the dialect counts a prompt's tokens."""
    id_prefix: ClassVar[str]
    stream: ClassVar[type["StreamWriter"]]
    upstream: ClassVar[type["Upstream"]]

    @abstractmethod
    def parse(self, body: bytes) -> Request:
        """Raises ApiError for a body that is malformed, or that asks for something we cannot honour.

        An item seen before comes back as the same Message object.
        """

    def parse_call(self, body: bytes, url: Mapping[str, str]) -> Request:
        """`parse`, for a dialect that says more in the URL. `url` holds the query and the route's variables."""
        return self.parse(body)

    def remember(self, request: Request, id: str, reply: Reply) -> None:  # noqa: B027
        """Called once a reply is recorded, for dialects in which a later request may refer to it by `id`."""

    def remember_relayed(self, request: Request, sent: bytes) -> None:  # noqa: B027
        """Called next, if the reply leaves in a provider's own words: its body, or the last events of its stream."""

    @staticmethod
    @abstractmethod
    def write_reply(request: Request, id: str, reply: Reply) -> Json: ...

    @staticmethod
    @abstractmethod
    def write_error(error: ApiError) -> Json:
        """In the shape and the words that this dialect's clients recognise."""

    def new_id(self) -> str:
        return new_id(self.id_prefix)

    def reply_body(self, request: Request, id: str, reply: Reply) -> bytes:
        return msgspec.json.encode(self.write_reply(request, id, reply))

    @classmethod
    def error_body(cls, error: ApiError) -> tuple[int, bytes]:
        """The HTTP status and the body."""
        return STATUS[error.kind], msgspec.json.encode(cls.write_error(error))

    def count_body(self, tokens: int) -> bytes:
        return msgspec.json.encode({"input_tokens": tokens})


class StreamWriter(ABC):
    """The events of one streamed answer: `open`, any number of `heartbeat`, then `reply` or `error`."""

    filler: ClassVar[bytes] = COMMENT
    """What clients skip between the events of a relayed stream."""

    def __init__(self, request: Request, id: str) -> None:
        self._request = request
        self._id = id

    @abstractmethod
    def open(self) -> bytes: ...

    @abstractmethod
    def heartbeat(self) -> bytes:
        """An event of the protocol, not only a comment: Codex's idle timer ignores comments."""

    @abstractmethod
    def reply(self, reply: Reply) -> bytes: ...

    @abstractmethod
    def error(self, error: ApiError) -> bytes: ...


class Upstream(ABC):
    """The client's face of a dialect. A reply that cannot be read raises ApiError("unavailable")."""

    path: ClassVar[str]
    """After a base URL that ends in a version. In each path, "{model}" stands for the model's name."""
    version: ClassVar[str] = "v1"
    """For a base URL that has none."""
    stream_path: ClassVar[str | None] = None
    """For a streamed call, if not `path`."""
    count_key: ClassVar[str] = "input_tokens"
    """The field of the count in an answer from `count_path`."""
    count_path: ClassVar[str | None] = None
    count_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of a request that `count_path` accepts."""
    effort_field: ClassVar[tuple[str, ...]] = ()
    """The keys that lead to a request's reasoning effort. Empty if a run cannot set it."""

    @abstractmethod
    def headers(self, api_key: str | None, relayed: Mapping[str, str]) -> dict[str, str]:
        """`relayed` holds the harness's headers, of which only the dialect's own feature flags are passed on."""

    @abstractmethod
    def translate(self, request: Request, messages: Sequence[Message], model: str, sampling: SamplingParams) -> bytes:
        """A body, not streamed, that says `messages` in this dialect. `request` may be in any.

        If it is in this one, its other fields and its unchanged items stay as the harness sent them.
        """

    @abstractmethod
    def relay(self, request: Request, model: str, sampling: SamplingParams) -> bytes:
        """The body of a request in this same dialect, with only the model and the sampling settings changed."""

    @abstractmethod
    def parse_reply(self, request: Request, body: bytes) -> tuple[str, Reply]:
        """The provider's id for the reply, and the reply."""

    @abstractmethod
    def read_stream(self, request: Request) -> "StreamReader": ...

    def count_request(self, fields: Json, model: str) -> Json:
        """The body for `count_path`, from the `count_fields` of a translation."""
        return fields

    def parse_error(self, status: int, body: bytes) -> ApiError:
        return read_refusal(status, body)

    def adapt(self, refusal: ApiError) -> None:  # noqa: B027
        """Learn from a refusal how this provider differs from others, so that later bodies suit it."""


class StreamReader(ABC):
    """Assembles a reply from the events of a relayed stream."""

    @abstractmethod
    def feed(self, event: str, data: bytes) -> bool:
        """True from the first event on which a client may take the reply as finished."""

    def is_delta(self, raw: bytes) -> bool:
        """Whether one whole event, at a glance, only adds to the reply. It may then be passed on before it is fed."""
        return False

    def unasked(self) -> bool:
        """Whether the event just fed is one that we asked for, and the harness does not expect."""
        return False

    @abstractmethod
    def result(self) -> tuple[str, Reply]:
        """Raises ApiError if the stream broke off or ended in an error."""
