"""An engine that says what a script tells it to, behind vLLM's routes.

    async with ScriptedEngine(folder, lambda prompt: "4" if "2 + 2" in prompt.text else "Pass.") as engine:
        model = Model(name=str(folder), engine="vllm", base_url=engine.url)

It also stands in for the `vllm` command, so that a farm can start replicas of it:

    executable = ["python", "-m", "rollout_farm.testing.engine"]
    args = ["--script", "/path/to/file.py:function"]
"""

import argparse
import asyncio
import inspect
import json
import os
import re
import zlib
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from aiohttp import web
from tokenizers import Tokenizer

from rollout_farm.engines import wire
from rollout_farm.engines.server import Backend, Completion, serving, terminated
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import SamplingParams

_IMAGE_TOKENS = ("<|image|>", "<image>", "<|image_pad|>")
_MARKUP = re.compile(r"[<{\[]")
_LEAST_OVERLAP = 8


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    """As they were sent, with one placeholder for each image."""
    sampling: SamplingParams
    request: wire.Request = field(repr=False)
    """Everything else: `model`, `cache_salt`, `content_parts`, `sampling_params.stop` and so on."""
    _tokenizer: Tokenizer = field(repr=False)

    @cached_property
    def text(self) -> str:
        """With control tokens spelled out."""
        return str(self._tokenizer.decode(self.ids, skip_special_tokens=False))


@dataclass(frozen=True, slots=True)
class Say:
    """A reply with a delay or a fault."""

    reply: str | list[int] = ""
    status: int = 200
    """Any other status is an error, with `reply` as its message."""
    delay: float = 0.0
    """Seconds before the first token, and below before each."""
    token_delay: float = 0.0
    missing_ids: int = 0
    """How many tokens are counted in the usage, but left off the end."""
    null_logprob: bool = False
    abort_after: int | None = None
    """Abort the request after this many tokens. The client then asks for the rest, with those in its prompt."""


Reply = str | list[int] | Say
Script = Callable[[Prompt], Reply | Awaitable[Reply]]


def logprob_of(token: int) -> float:
    """The logprob that the scripted engine gives a token, wherever it stands. Exact in float32."""
    return -(1 + token * 37 % 127) / 64


def experts_of(token: int) -> list[list[int]]:
    """The two experts, in each of three layers, that the scripted engine routes a token to."""
    return [[(token + layer) % 8, (token + layer + 3) % 8] for layer in range(3)]


class ScriptedEngine(Backend):
    """A reply gets the end token unless it ends with a stop token, and is cut by `max_tokens` and stop strings.

    A forced call or a schema takes several requests, each with the reply so far in its prompt. A script may give the
    whole reply every time: the engine goes on from where the prompt ends. It ignores grammars.
    """

    url: str
    requests: list[Prompt]

    def __init__(
        self,
        model_folder: Path | str,
        script: Script,
        *,
        name: str | None = None,
        context_window: int | None = None,
        cache_tokens: int | None = None,
        routed_experts: bool = False,
        api_key: str | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        record: bool = True,
    ) -> None:
        """With `cache_tokens`, it reports a KV cache of that size, which the prompts of its open requests fill."""
        folder = Path(model_folder)
        window = context_window or _read(folder / "config.json").get("max_position_embeddings", 262_144)
        super().__init__(name or str(folder), window)
        self.script, self.cache_tokens = script, cache_tokens
        self.requests = []
        self.reloads: list[str] = []
        """The checkpoint folders that it was told to load."""
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        end = _read(folder / "tokenizer_config.json")["eos_token"]
        (self._end,) = self._tokenizer.encode(
            end if isinstance(end, str) else end["content"], add_special_tokens=False
        ).ids
        self._routed_experts = routed_experts
        self._record = record
        self._address = (host, port, api_key)
        self._aborts = 0
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        port = await self._stack.enter_async_context(serving(self, *self._address))
        self.url = f"http://{self._address[0]}:{port}"
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    async def generate(self, request: wire.Request) -> wire.Response:
        self.used_tokens += len(request.token_ids)
        try:
            return await self._generate(request)
        finally:
            self.used_tokens -= len(request.token_ids)

    async def _generate(self, request: wire.Request) -> wire.Response:
        params, aborts = request.sampling_params, self._aborts
        completion = self._expand_images(request)
        self.check_fits(completion.prompt)
        await self.resumed.wait()
        say = await self._consult(request)
        if say.delay:
            await asyncio.sleep(say.delay)
        if say.status != 200:
            error = web.HTTPError(text=str(say.reply or "a scripted fault"))
            error.set_status(say.status)
            raise error

        self.prompt_tokens += len(completion.prompt)
        ids, completion.finish = self._tokens(say.reply, params, self.context_window - len(completion.prompt))
        truncates = params.top_k > 0 or params.top_p < 1
        for token in ids:
            if say.token_delay:
                await asyncio.sleep(say.token_delay)
            if aborts != self._aborts or len(completion.ids) == say.abort_after:
                completion.finish = "abort"
                break
            await self.resumed.wait()
            kept = [token, token ^ 1][: params.top_k or None] if params.temperature and truncates else None
            completion.append(token, 0.0 if params.top_k == 1 else logprob_of(token), self.label, kept)
            self.generation_tokens += 1
        self.steps += 1

        if params.prompt_logprobs is not None:
            completion.prompt_logprobs = [logprob_of(token) for token in completion.prompt[1:]]
        if self._routed_experts:
            import numpy as np

            routed = (completion.prompt + completion.ids)[params.routed_experts_prompt_start : -1]
            completion.experts = np.array([experts_of(token) for token in routed], np.uint8).reshape(-1, 3, 2)
        if say.null_logprob:
            completion.logprobs[-1] = None
        response = completion.response(request)
        if say.missing_ids:
            response.choices[0].token_ids = completion.ids[: -say.missing_ids]
        return response

    async def pause(self, abort: bool) -> None:
        self._aborts += abort

    async def reload(self, path: str) -> None:
        self.reloads.append(path)

    async def load_adapter(self, name: str, path: str) -> None:
        """There are no weights to adapt: a script tells adapters apart by `prompt.request.model`."""

    async def _consult(self, request: wire.Request) -> Say:
        params = request.sampling_params
        if request.request_id.startswith(wire.PROBE_PREFIX) or params.prompt_logprobs is not None:
            return Say()
        top_p = params.top_p if params.top_p < 1 else None
        sampling = SamplingParams(params.temperature, top_p, params.top_k or None, params.max_tokens, params.seed)
        prompt = Prompt(request.token_ids, sampling, request, self._tokenizer)
        if self._record:
            self.requests.append(prompt)
        reply = self.script(prompt)
        if inspect.isawaitable(reply):
            reply = await reply
        say = reply if isinstance(reply, Say) else Say(reply)
        return replace(say, reply=self._rest(say.reply, request.token_ids)) if isinstance(say.reply, str) else say

    def _rest(self, reply: str, prompt: list[int]) -> str:
        """`reply` without the markup and text that the prompt already ends with, however that is spaced."""
        if not _MARKUP.search(reply):
            return reply
        turn = list(takewhile(self._end.__ne__, reversed(prompt)))[::-1]
        begun, whole = ("".join(text.split()) for text in (self._tokenizer.decode(turn, False), reply))
        starts = (match.start() for match in re.finditer(re.escape(whole[:_LEAST_OVERLAP]), begun))
        said = next((begun[start:] for start in starts if whole.startswith(begun[start:])), "")
        if not _MARKUP.search(said) or self._tokenizer.token_to_id(said) is not None:
            return reply
        end = [match.end() for match in re.finditer(r"\S", reply)][len(said) - 1]
        return reply[end:].lstrip() if self._tokenizer.decode(prompt[-1:])[-1:].isspace() else reply[end:]

    def _tokens(self, reply: str | list[int], params: wire.Params, room: int) -> tuple[list[int], str]:
        ids = self._tokenizer.encode(reply, add_special_tokens=False).ids if isinstance(reply, str) else list(reply)
        ids.append(self._end)
        stops = {self._end, *params.stop_token_ids}
        for count, token in enumerate(ids[: min(params.max_tokens, room)], 1):
            text = self._tokenizer.decode(ids[:count]) if params.stop else ""
            if token in stops or any(stop in text for stop in params.stop):
                return ids[:count], "stop"
        return ids[: min(params.max_tokens, room)], "length"

    def _expand_images(self, request: wire.Request) -> Completion:
        """Each placeholder becomes four to seven of itself, depending on the image."""
        if not request.content_parts:
            return Completion(request.token_ids)
        placeholders = {self._tokenizer.token_to_id(token) for token in _IMAGE_TOKENS}
        if (found := sum(token in placeholders for token in request.token_ids)) != len(request.content_parts):
            raise ApiError("invalid", f"{len(request.content_parts)} images came with {found} placeholders")
        completion, images = Completion([]), iter(request.content_parts)
        for token in request.token_ids:
            length = 1
            if token in placeholders:
                length = 4 + zlib.crc32(next(images).url.encode()) % 4
                completion.image_spans.append(wire.Placeholder(len(completion.prompt), length))
            completion.prompt += [token] * length
        return completion


def _read(file: Path) -> Any:
    return json.loads(file.read_text(encoding="utf-8"))


async def _serve() -> None:
    from rollout_farm.plugins import load_object

    parser = argparse.ArgumentParser(description="Stands in for vLLM, and ignores its other flags.", allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model", help="a model folder")
    parser.add_argument("--script", required=True, help="file.py:function or package.module:function")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--served-model-name")
    parser.add_argument("--tokenizer")
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--num-gpu-blocks-override", type=int, help="report a KV cache of so many blocks of 16 tokens")
    parser.add_argument("--enable-return-routed-experts", action="store_true")
    parser.add_argument("--headless", action="store_true", help="serve nothing, as a later pipeline stage does")
    flags, _ = parser.parse_known_args()
    if flags.headless:
        await terminated()
        return
    async with ScriptedEngine(
        flags.tokenizer or flags.model,
        load_object(flags.script, Path.cwd()),
        name=flags.served_model_name or flags.model,
        context_window=flags.max_model_len,
        cache_tokens=flags.num_gpu_blocks_override and 16 * flags.num_gpu_blocks_override,
        routed_experts=flags.enable_return_routed_experts,
        api_key=os.environ.get("VLLM_API_KEY"),
        host=flags.host,
        port=flags.port,
        record=False,
    ):
        await terminated()


if __name__ == "__main__":
    # A script imports `Say` from this module under its own name, which is not `__main__`.
    from rollout_farm.testing import engine

    asyncio.run(engine._serve())
