import asyncio
import inspect

from rollout_farm.engines.client import TokenEngine
from rollout_farm.engines.routing import Route
from rollout_farm.trace.calls import SamplingParams


async def until(condition, seconds=120):
    async with asyncio.timeout(seconds):
        while not (await met if inspect.isawaitable(met := condition()) else met):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def client_of(url, model, http, api_key=None):
    engine = TokenEngine(model, api_key, http)
    engine.set_replicas([url])
    return engine


async def sample_to_train(engine, prompt, **sampling):
    """The settings that were used, and the reply."""
    used = await engine.truncation.fit(SamplingParams(**sampling), trains=True)
    return used, await engine.generate(prompt, used, Route("group"), stop_ids=(), trains=True)


def sample(engine, prompt, *, stop=(), stop_ids=(), images=(), experts_from=None, **sampling):
    options = {"stop": stop, "stop_ids": stop_ids, "images": images, "experts_from": experts_from}
    return engine.generate(prompt, SamplingParams(**sampling), Route("group"), **options)


async def metric(url, name, http):
    async with http.get(url + "/metrics") as response:
        lines = (await response.text()).splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith((f"vllm:{name} ", f"vllm:{name}{{")))
