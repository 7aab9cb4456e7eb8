"""Joins the server to the batch. All work with tensors happens on one thread, one piece at a time."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import transformers

from rollout_farm.engines import wire
from rollout_farm.engines.checkpoints import read_checkpoint
from rollout_farm.engines.local.adapter import Adapter
from rollout_farm.engines.local.batch import Batch
from rollout_farm.engines.local.network import Network
from rollout_farm.engines.local.sequence import ActiveSequence
from rollout_farm.engines.server import Backend, Completion
from rollout_farm.errors import ApiError, ConfigError

if TYPE_CHECKING:
    from rollout_farm.engines.local.images import Images

MAX_REQUESTS = 8192
_LEFT_AT_DEFAULT = ("structured_outputs", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")

T = TypeVar("T")
log = logging.getLogger(__name__)


class LocalBackend(Backend):
    def __init__(self, network: Network, tokenizer: str | None, context_window: int | None, max_batch: int) -> None:
        trained = getattr(network.config, "max_position_embeddings", None) or context_window or 2048
        if context_window and context_window > trained:
            raise ConfigError(f"model.context_window is {context_window}, but {network.name} takes {trained} tokens")
        super().__init__(network.name, context_window or trained)
        self.batch = Batch(network, max_batch)
        self.cache_tokens = self.batch.room
        self._network = network
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer or network.name)
        ends = network.model.generation_config.eos_token_id
        self._end_ids = frozenset(ends if isinstance(ends, list) else [ends]) - {None}
        self._images: Images | None = None
        self._adapters: dict[str, Adapter] = {}
        self._arrivals: list[ActiveSequence] = []
        self._has_work = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "model")

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            await self.resumed.wait()
            arrivals, self._arrivals = self._arrivals, []
            ended, error = await self._on_thread(self._step, arrivals)
            self.steps += 1
            self.prompt_tokens, self.generation_tokens = self.batch.prompt_tokens, self.batch.generation_tokens
            self.waiting = len(self._arrivals) + sum(seq.row is None for seq in self.batch.sequences)
            self.used_tokens = sum(seq.row.pool.capacity for seq in self.batch.sequences if seq.row)
            _finish(ended, error)
            if not (self.batch.sequences or self._arrivals):
                self._has_work.clear()

    async def generate(self, request: wire.Request) -> wire.Response:
        self._check(request)
        params, urls = request.sampling_params, [part.url for part in request.content_parts]
        adapter = self._adapters.get(request.model or "")
        completion, embeddings = Completion(request.token_ids), dict[int, torch.Tensor]()
        if urls:
            completion.prompt, completion.image_spans, embeddings = await self._on_thread(self._expand, request)
            self.check_fits(completion.prompt)
        if params.prompt_logprobs is not None:
            completion.prompt_logprobs = []
        seq = ActiveSequence(
            request,
            completion,
            limit=min(params.max_tokens, self.context_window - len(completion.prompt)),
            stop_ids=frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self._end_ids),
            decode=lambda ids: self._tokenizer.decode(ids, skip_special_tokens=True),
            result=asyncio.get_running_loop().create_future(),
            adapter=adapter,
            scope=(request.cache_salt, adapter, hash(tuple(urls))),
            embeddings=embeddings,
        )
        self._arrivals.append(seq)
        self._has_work.set()
        await seq.result
        if seq.experts:
            rows = torch.stack(seq.experts)[params.routed_experts_prompt_start :].numpy()
            completion.experts = rows.astype("uint8" if self._network.expert_count <= 256 else "uint16")
        return completion.response(request)

    async def pause(self, abort: bool) -> None:
        ended = await self._on_thread(self._drop, abort)
        if abort:
            ended, self._arrivals = ended + self._arrivals, []
        for seq in ended:
            seq.completion.finish = "abort"
        _finish(ended, None)

    async def reload(self, path: str) -> None:
        await self._on_thread(self._reload, path)

    async def load_adapter(self, name: str, path: str) -> None:
        adapter = await self._on_thread(lambda: Adapter(Path(path), self._network.model))
        self._adapters = {each: self._adapters[each] for each in self.adapters} | {name: adapter}

    def _check(self, request: wire.Request) -> None:
        defaults = wire.Params()
        for name in _LEFT_AT_DEFAULT:
            if getattr(request.sampling_params, name) != getattr(defaults, name):
                raise ApiError("invalid", f"the 'local' engine does not support {name}")
        self.check_fits(request.token_ids)
        if min(request.token_ids) < 0 or max(request.token_ids) >= self._network.vocabulary:
            raise ApiError("invalid", f"a token id is outside the vocabulary of {self._network.vocabulary}")
        if request.content_parts and not self._network.sees_images:
            raise ApiError("invalid", f"{self.name} does not take images")
        if len(self._arrivals) + len(self.batch.sequences) >= MAX_REQUESTS:
            raise ApiError("rate_limited", f"{MAX_REQUESTS} requests are already waiting")

    async def _on_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            result: T = await asyncio.wrap_future(self._thread.submit(torch.inference_mode()(work), *arguments))
        except ConfigError as error:
            raise ApiError("invalid", str(error)) from None
        return result

    def _step(self, arrivals: list[ActiveSequence]) -> tuple[list[ActiveSequence], Exception | None]:
        self.batch.sequences += arrivals
        try:
            # A pause may have begun since this step was asked for.
            return self.batch.step(self.label) if self.resumed.is_set() else [], None
        except Exception as error:
            log.exception("a step failed")
            return self._drop(sequences_too=True), error

    def _drop(self, sequences_too: bool) -> list[ActiveSequence]:
        self.batch.forget()
        if not sequences_too:
            return []
        dropped, self.batch.sequences = self.batch.sequences, []
        return dropped

    def _reload(self, path: str) -> None:
        read_checkpoint(Path(path))
        self.batch.forget()
        self._network.load(path)
        if self._images:
            self._images.forget()
        for seq in [*self.batch.sequences, *self._arrivals]:
            if seq.embeddings:
                seq.embeddings = self._expand(seq.request)[2]

    def _expand(self, request: wire.Request) -> tuple[list[int], list[wire.Placeholder], dict[int, torch.Tensor]]:
        from rollout_farm.engines.local.images import Images

        self._images = self._images or Images(self._network)
        return self._images.expand(request.token_ids, [part.url for part in request.content_parts])


def _finish(sequences: list[ActiveSequence], error: Exception | None) -> None:
    for seq in sequences:
        if seq.result.done():
            continue
        if error:
            seq.result.set_exception(error)
        else:
            seq.result.set_result(None)
