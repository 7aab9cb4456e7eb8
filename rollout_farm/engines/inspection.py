"""Checks that a running server can give tokens that are fit to train on."""

import math
import uuid
from dataclasses import dataclass
from functools import partial

import aiohttp
import msgspec

from rollout_farm.engines import wire
from rollout_farm.engines.load import read_load
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError, describe

_TIMEOUT = aiohttp.ClientTimeout(total=300, sock_connect=10)


@dataclass(frozen=True, slots=True)
class ServerInfo:
    context_window: int
    """The server's context window, or `model.context_window` if that is smaller."""
    warnings: tuple[str, ...] = ()
    version: int = 0
    """The version of the weights that it holds; 0 for the model's own."""
    may_be_cpu: bool = False
    """Whether it is a vLLM that does not say that it runs on another device."""
    engines: int = 1
    """How many it has behind its one address, each with a cache of its own."""

    def refuse_trained(self, url: str) -> None:
        """Raises ConfigError if it holds trained weights. Call it where the run has none to replace them with."""
        if self.version:
            raise ConfigError(
                f"{url} still holds version {self.version} of some run's trained weights, not the model that it is "
                "named for; restart it (to evaluate a checkpoint, serve its folder as model.name)"
            )


async def takes_seeds(url: str, api_key: str | None, http: aiohttp.ClientSession) -> bool:
    """vLLM on a CPU dies on a seeded request that it prefills in chunks, and names its device only in dev mode."""
    get = partial(http.get, headers=wire.authorization(api_key), timeout=_TIMEOUT, allow_redirects=False)
    async with get(url + "/version") as response:
        if response.status == 404:  # Not vLLM, but one of our own servers.
            return True
    async with get(url + "/server_info") as response:
        return response.status == 200 and b"device_config=cpu" not in await response.read()


async def inspect_server(url: str, model: Model, api_key: str | None, http: aiohttp.ClientSession) -> ServerInfo:
    url = wire.root_url(url)

    async def ask(path: str, request: wire.Request | None = None) -> tuple[int, bytes]:
        async with http.request(
            "POST" if request else "GET",
            url + path,
            json=request and msgspec.to_builtins(request),
            headers=wire.authorization(api_key),
            timeout=_TIMEOUT,
            allow_redirects=False,
        ) as response:
            return response.status, await response.read()

    # The prompt is nonsense, so that no model is sure of what follows.
    params = wire.Params(max_tokens=3, top_k=1, ignore_eos=True)
    probe = wire.Request([41, 7, 93, 18], params, model.name, wire.PROBE_PREFIX + uuid.uuid4().hex)
    try:
        window = _context_window(url, model, *await ask("/v1/models"))
        _check_probe(url, model, *await ask(wire.GENERATE, probe))
        seeded = await takes_seeds(url, api_key, http)
        status, body = await ask("/weight_info")
        label = msgspec.json.decode(body, type=wire.WeightInfo).weight_version if status == 200 else None
        version = wire.version_of(label)
    except (aiohttp.ClientError, OSError) as error:
        raise ConfigError(f"cannot reach the engine at {url}: {describe(error)}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{url} does not answer as vLLM does ({error}); for a hosted API use 'endpoint'") from None
    except ValueError as error:
        raise ConfigError(f"{url}: {error}; restart it, or set a number through /update_weight_version") from None

    warnings = [] if seeded else [f"{url} gets no seeds, as they can crash a vLLM that runs on a CPU"]
    if status != 200:
        warnings.append(f"{url} cannot take new weights; for that, start it with VLLM_SERVER_DEV_MODE=1")
    if model.context_window and model.context_window > window:
        warnings.append(f"model.context_window is {model.context_window}, but {url} takes only {window} tokens")
    engines = load.engines if (load := await read_load(url, api_key, http)) else 1
    return ServerInfo(min(window, model.context_window or window), tuple(warnings), version, not seeded, engines)


def _context_window(url: str, model: Model, status: int, body: bytes) -> int:
    if status in (401, 403):
        raise ConfigError(f"{url} refused the key ({status}); name the variable that holds it in model.api_key_env")
    if status != 200:
        raise ConfigError(f"{url}/v1/models answered {status}: {wire.error_message(body)}")
    cards = {card.id: card for card in msgspec.json.decode(body, type=wire.Cards).data}
    if model.name not in cards:
        raise ConfigError(f"{url} does not serve {model.name!r}, but {', '.join(map(repr, cards)) or 'nothing'}")
    if not (window := cards[model.name].max_model_len or model.context_window):
        raise ConfigError(f"{url} does not say how long a context it takes; set model.context_window")
    return window


def _check_probe(url: str, model: Model, status: int, body: bytes) -> None:
    if status in (403, 404, 405):
        raise ConfigError(f"{url} has no token route ({wire.GENERATE}); start vLLM with --enable-scale-out")
    if status != 200:
        raise ConfigError(f"{url} answered a test request with {status}: {wire.error_message(body)}")
    choice = msgspec.json.decode(body, type=wire.Response).choices[0]
    entries = choice.logprobs.content if choice.logprobs else None
    if not entries or not all(_is_certain(entry.logprob) for entry in entries):
        raise ConfigError(
            f"{url} gives raw logprobs, which ignore temperature, top-p and top-k; "
            "start vLLM with --logprobs-mode processed_logprobs"
        )
    if model.routed_experts and choice.routed_experts is None:
        raise ConfigError(f"{url} reports no routed experts; start vLLM with --enable-return-routed-experts")


def _is_certain(logprob: float | None) -> bool:
    """Under top_k = 1, a sampled token has probability 1, or 1/n where n tokens tie for first place."""
    return logprob is not None and any(abs(logprob + math.log(ties)) < 1e-4 for ties in range(1, 9))
