"""How full a replica is, as its /metrics page says."""

from collections import defaultdict
from dataclasses import dataclass, field

import aiohttp

from rollout_farm.engines import wire

_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "cache_config_info")
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_MOST_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Load:
    running: int
    waiting: int
    used_tokens: float
    """How much of the KV cache the running requests hold. What is kept for an agent's next call counts as free."""
    cache_tokens: int
    engines: int = field(default=1, compare=False)
    """Above 1 for a data-parallel server."""


def parse_load(metrics: str) -> Load | None:
    """None unless the page reports both the queue and the cache. A data-parallel server's engines are added up."""
    from prometheus_client.parser import text_string_to_metric_families

    # Most of the page is histograms, which are slow to parse.
    starts = tuple(f"vllm:{name}{end}" for name in _GAUGES for end in " {")
    lines = "\n".join(line for line in metrics.split("\n") if line.startswith(starts))
    gauges: defaultdict[str, list[float]] = defaultdict(list)
    try:
        for sample in (each for family in text_string_to_metric_families(lines) for each in family.samples):
            name = sample.name.removeprefix("vllm:")
            gauges[name].append(_cache_tokens(sample.labels) if name == "cache_config_info" else sample.value)
    except (ValueError, IndexError):
        return None
    if not all(0 <= value < 1e15 for values in gauges.values() for value in values):
        return None
    if len(gauges) < len(_GAUGES) or not (tokens := int(sum(gauges["cache_config_info"]))):
        return None
    # With several API servers, an engine that has had no work yet reports its cache's size, but not its use.
    usage, engines = gauges["kv_cache_usage_perc"], len(gauges["cache_config_info"])
    running, waiting = (int(sum(gauges[f"num_requests_{state}"])) for state in ("running", "waiting"))
    return Load(running, waiting, tokens * sum(usage) / engines, tokens, engines)


def _cache_tokens(labels: dict[str, str]) -> int:
    sizes = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    # The product is wrong for a model with several kinds of layer, but older releases give nothing else.
    return sizes.get("kv_cache_size_tokens") or sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0)


async def read_load(url: str, api_key: str | None, http: aiohttp.ClientSession) -> Load | None:
    """None if the server does not answer, or does not report its load."""
    # Compressing the page would cost the server more than sending it.
    headers, page = {"Accept-Encoding": "identity", **wire.authorization(api_key)}, bytearray()
    try:
        async with http.get(
            wire.root_url(url) + "/metrics", headers=headers, timeout=_TIMEOUT, allow_redirects=False
        ) as response:
            async for chunk in response.content.iter_any():
                page += chunk
                if len(page) > _MOST_BYTES:
                    return None
    except (aiohttp.ClientError, OSError):
        return None
    return parse_load(page.decode(errors="replace")) if response.status == 200 else None
