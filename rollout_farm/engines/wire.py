"""The part of vLLM's token route that we speak, as a client and as a server."""

import base64
import io
from array import array
from typing import Annotated, Any

import msgspec
import xxhash

from rollout_farm.trace.experts import RoutedExperts

GENERATE = "/inference/v1/generate"
LOGPROB_FLOOR = -9999.0
"""What vLLM sends in place of NaN and minus infinity."""
PROBE_PREFIX = "rollout-farm-probe-"
"""Starts the id of a request that only tests the server."""

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
"""A token id, or a number of tokens, as they are stored."""


class Params(msgspec.Struct):
    """Every field is always sent: vLLM would take a missing one from the model's generation_config.json."""

    max_tokens: Annotated[int, msgspec.Meta(ge=1)] = 16
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logprobs: int | None = 0
    prompt_logprobs: int | None = None
    structured_outputs: dict[str, Any] | None = None
    routed_experts_prompt_start: Annotated[int, msgspec.Meta(ge=0)] = 0


class ImagePart(msgspec.Struct, tag="image_url"):
    url: str


class Request(msgspec.Struct, omit_defaults=True):
    token_ids: Annotated[list[int], msgspec.Meta(min_length=1)]
    sampling_params: Params
    model: str | None = None
    request_id: str = ""
    cache_salt: str | None = None
    content_parts: list[ImagePart] = []
    return_token_ids: bool = False


class RequestEncoder:
    """Writes the requests of one rollout. Each prompt extends the last, so only its new ids are written as JSON."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._count, self._digest = 0, b""

    def encode(self, request: Request) -> bytes:
        ids = request.token_ids if isinstance(request.token_ids, array) else array("i", request.token_ids)
        hasher = xxhash.xxh3_128(memoryview(ids)[: self._count])
        if hasher.digest() != self._digest:
            self._text, self._count, hasher = bytearray(), 0, xxhash.xxh3_128()
        if new := ids[self._count :]:
            self._text += (b"," if self._count else b"") + msgspec.json.encode(new.tolist())[1:-1]
            hasher.update(new)
        self._count, self._digest = len(ids), hasher.digest()
        head, bracket, rest = msgspec.json.encode(msgspec.structs.replace(request, token_ids=[])).partition(b"[")
        return b"".join([head, bracket, self._text, rest])


class Logprob(msgspec.Struct, omit_defaults=True):
    logprob: float | None = None
    token_id: Count | None = None
    top_logprobs: "list[Logprob] | None" = None


class Logprobs(msgspec.Struct):
    content: list[Logprob] | None = None


class LabelSpan(msgspec.Struct):
    version: str | None
    start: int
    end: int


class Choice(msgspec.Struct):
    token_ids: list[Count] | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    weight_versions: list[LabelSpan] | None = None
    routed_experts: str | None = None
    kept_ids: list[list[Count]] | None = None
    """From our own servers: the ids that each token was drawn among, under top_p or top_k. vLLM's are below."""
    sampling_mask: list[list[Count]] | None = None


class PromptDetails(msgspec.Struct):
    cached_tokens: Count | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None


class Placeholder(msgspec.Struct):
    offset: Count
    length: Count


class Response(msgspec.Struct):
    choices: Annotated[list[Choice], msgspec.Meta(min_length=1)]
    usage: Usage | None = None
    prompt_logprobs: list[dict[str, Logprob] | None] | None = None
    prompt_token_ids: list[Count] | None = None
    mm_placeholders: dict[str, list[Placeholder]] | None = None


class Card(msgspec.Struct):
    id: str
    max_model_len: Count | None = None


class Cards(msgspec.Struct):
    data: list[Card]


class WeightInfo(msgspec.Struct):
    weight_version: str | None = None


def root_url(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def authorization(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def error_message(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:500]
    except (ValueError, KeyError, TypeError, RecursionError):
        return body[:500].decode(errors="replace")


def version_of(label: str | None) -> int:
    """The version that an engine's label of its weights stands for. Raises ValueError for a label that is not ours."""
    if label is None or label == "default":
        return 0
    if not label.isdecimal() or len(label) > 18:
        raise ValueError(f"the engine labels its weights {label!r:.60}, which is not a version number")
    return int(label)


def encode_experts(rows: Any) -> str:
    """`rows` is an array of shape (tokens, layers, top_k)."""
    import numpy as np

    file = io.BytesIO()
    np.save(file, rows)
    return base64.b64encode(file.getvalue()).decode()


def decode_experts(encoded: str, start: int) -> tuple[RoutedExperts, int]:
    """The experts, and how many tokens they cover. Raises ValueError."""
    import numpy as np

    try:
        # msgspec decodes base64 four times as fast as the standard library.
        rows = np.load(io.BytesIO(msgspec.convert(encoded, bytes)), allow_pickle=False)
        count, layers, top_k = rows.shape
        if rows.dtype.kind not in "iu" or not layers * top_k:
            raise ValueError(f"they are {rows.dtype} of the shape {rows.shape}")
    except (ValueError, EOFError) as error:
        raise ValueError(f"the engine's routed experts are unreadable ({error})") from None
    return RoutedExperts(start, layers, top_k, rows.dtype.name, rows.tobytes()), count
