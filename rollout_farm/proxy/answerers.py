"""Chooses what answers a model's calls."""

import asyncio
import re

import aiohttp

from rollout_farm.engines.client import TokenEngine
from rollout_farm.engines.endpoint.client import Endpoint
from rollout_farm.engines.settings import Model, Sampling
from rollout_farm.engines.truncation import LISTED_TOP_K, MASK_FLAG, MASKED_TOP_K, MOST_LISTED, listed_for
from rollout_farm.errors import ConfigError, Failure
from rollout_farm.proxy.controls import refusal_of_images
from rollout_farm.proxy.relay import Relay
from rollout_farm.proxy.sampler import Sampler
from rollout_farm.tokens.base import Renderer
from rollout_farm.trace.calls import SamplingParams

_NO_IMAGES = re.compile(r"""--language.model.only|--limit.mm.per.prompt(\.| .*)image["']?[ =:]+0\b""")


def renderer_for(model: Model) -> Renderer:
    # Here, so that a process that only relays, or only needs a session, loads no tokenizer and no Jinja.
    from rollout_farm.tokens.load import load_renderer

    return load_renderer(
        model.tokenizer or model.name,
        chat_template=model.chat_template,
        template_args=model.template_args,
        tool_format=model.tool_format_plugin,
        reasoning=model.reasoning,
    )


def answerer_for(
    model: Model, api_key: str | None, context_window: int | None, http: aiohttp.ClientSession
) -> Sampler | Relay:
    """`context_window` is the engine's own. A Sampler's engine still has to be told its replicas."""
    if not model.yields_tokens:
        return Relay(model, Endpoint(model, api_key, http))
    assert context_window is not None
    window = min(context_window, model.context_window or context_window)
    return Sampler(model.name, renderer_for(model), TokenEngine(model, api_key, http), window, model.routed_experts)


async def check_takes_images(model: Model, api_key: str | None, http: aiohttp.ClientSession) -> None:
    """Raises ConfigError if the model takes no images. A running server is asked with one small image."""
    reason: object = None
    if model.yields_tokens and not (await asyncio.to_thread(renderer_for, model)).supports_images:
        reason = "its chat template has no place for them"
    elif _NO_IMAGES.search(" ".join(model.args)):
        reason = "its `args` allow none"
    elif model.base_url:
        impatient = model.model_copy(update={"retries": 0, "timeout": min(model.timeout, 60)})
        answerer = await asyncio.to_thread(answerer_for, impatient, api_key, model.context_window or 4096, http)
        if isinstance(answerer, Sampler):
            answerer.engine.set_replicas(model.base_url)
        reason = await refusal_of_images(answerer)
    if reason:
        raise ConfigError(f"{model.name} takes no images: {reason}")


async def check_kept_ids(model: Model, sampling: Sampling, http: aiohttp.ClientSession) -> list[str]:
    """Raises ConfigError if a server cannot tell the ids that `sampling` keeps. It gives warnings."""
    if not (asked := sampling.over(SamplingParams())).truncates:
        return []
    used, listed = asked, listed_for(asked.top_k or LISTED_TOP_K)
    remedy = f"--max-logprobs {listed} or {MASK_FLAG}" if listed <= MOST_LISTED else MASK_FLAG
    refusal = (
        "cannot tell which ids sampling.top_p and top_k keep, without which training is biased; "
        f"start vLLM with {remedy}, or unset both keys"
    )
    for url in model.base_url:
        engine = TokenEngine(model.model_copy(update={"retries": 0, "timeout": 300}), model.api_key(), http)
        engine.set_replicas([url])
        try:
            used = await engine.truncation.fit(asked, trains=True)
        except Failure as error:
            raise ConfigError(f"{url} failed a test request: {error}") from None
        if not used.truncates:
            raise ConfigError(f"{url} {refusal}")
    top_k = used.top_k
    if model.engine == "vllm" and not model.base_url:
        limit = model.flag("--max-logprobs") or ""
        if not model.returns_masks and listed > min(int(limit) if limit.isdecimal() else MOST_LISTED, MOST_LISTED):
            raise ConfigError(f"with these model.args, {model.name} {refusal}")
        top_k = top_k or (MASKED_TOP_K if model.returns_masks else LISTED_TOP_K)
    warning = f"vLLM tells the ids that top_p keeps only under a top_k, so the run samples with top_k = {top_k}"
    return [] if top_k == asked.top_k else [warning]


def http_session() -> aiohttp.ClientSession:
    """Callers set their own deadlines, and the scheduler bounds how many calls there are."""
    # Servers close idle connections after five seconds or more (uvicorn); a request that races that close is lost.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
    return aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(total=None), cookie_jar=aiohttp.DummyCookieJar()
    )
