"""Starts the replicas, samples a rollout, rechecks its logprobs on each of them, and has them take new weights."""

import asyncio
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.doctor import logprobs
from rollout_farm.doctor.disks import size_here, size_text
from rollout_farm.doctor.findings import Findings
from rollout_farm.doctor.rehearsal import Rehearsal, small_source
from rollout_farm.engines import wire
from rollout_farm.engines.checkpoints import model_folder
from rollout_farm.errors import ApiError, ConfigError, Failure, counted, describe
from rollout_farm.farm.plan import Mode
from rollout_farm.farm.ray import connect
from rollout_farm.farm.ray.connect import RayError, ray
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.proxy.answerers import http_session
from rollout_farm.store.audit import audit
from rollout_farm.store.reader import open_run
from rollout_farm.tasksets.source import iter_tasks
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trainers.feed import Feed

_TURNS = 4
_PLAIN = {"temperature": 1.0, "top_p": 1.0, "top_k": None}
"""An engine gives a prompt's logprobs only under these settings."""
_REPLICA_NEWS = re.compile(r"(?:replica|server) (\d+) (?:is out of service|does not serve)")
_SEE_LOG = "mend what the replica's log says, in logs/ of the rehearsal; most often it is model.args or memory"
_SEE_TRY = "see the cause with `rollout-farm try CONFIG --taskset {} --harness {}`"


def sampling_source(source: Source, config: Config, labels: list[str], output: str) -> Source:
    """Without `labels`, a sum stands in for the config's tasks, so that the model is checked all the same."""
    values = small_source(source, config, labels, output).values
    if not labels:
        values = {key: value for key, value in values.items() if key not in ("program", "rewrites")}
        values |= {"tasksets": [{"id": "arithmetic", "count": 1}], "harnesses": [{"id": "chat"}]}

    def shortened(own: dict[str, Any]) -> dict[str, Any]:
        limits = own.get("limits") or {}
        own = own | {"limits": limits | {"max_turns": min(limits.get("max_turns", _TURNS), _TURNS)}}
        is_plain = config.model and config.model.yields_tokens
        return own | {"sampling": (own.get("sampling") or {}) | _PLAIN} if is_plain else own

    values["tasksets"] = [
        each | {"run": shortened(each["run"])} if isinstance(each.get("run"), dict) else each
        for each in values["tasksets"]
    ]
    return Source(shortened(values), source.folder)


class Sampling:
    def __init__(
        self,
        source: Source,
        folder: Path,
        mode: Mode,
        tasks: Mapping[str, Task],
        findings: Findings,
        reporter: Reporter,
    ) -> None:
        """`source` is from `sampling_source`, and `folder` is the config's, as the other nodes know it."""
        self._folder = folder
        config = Config.load(source)
        tasks = tasks or {each.label: next(iter_tasks(each, 0)) for each in config.tasksets}
        self._rehearsal, self._source = Rehearsal(source, mode, tasks, reporter), source
        self._config, self._mode, self._findings, self._reporter = config, mode, findings, reporter
        self._sampled: logprobs.Sampled | None = None
        self._has_step = False

    async def check(self) -> None:
        findings, model = self._findings, self._config.engines.get("policy")
        async with http_session() as http, self._rehearsal.running():
            await self._wait_for_replicas(http)
            await self._check_rollouts(await self._rehearsal.rollouts())
            if not (model and model.yields_tokens):
                findings.skip_rest("the config calls no model that gives tokens", ("logprobs", "weights"))
                return
            before = await self._recheck("logprobs", "", http)
            if self._mode == "serve":
                await self._check_update(before, http)

    async def _wait_for_replicas(self, http: aiohttp.ClientSession) -> None:
        rehearsal, findings, started = self._rehearsal, self._findings, time.monotonic()
        models = {role: model for role, model in self._config.engines.items() if model.yields_tokens}
        wanted = sum(len(model.base_url) or model.replicas for model in models.values())

        def serving() -> int:
            return sum(len(access.replicas) for access in rehearsal.engines.values())

        await rehearsal.until(lambda: (serving() and serving() + len(self._lost(0)) >= wanted) or not wanted)
        for news in self._lost(0).values():
            findings.problem("replicas", news, _SEE_LOG)
        for role, model in models.items():
            access, seconds = rehearsal.engines[role], time.monotonic() - started
            found = {await _version_of(url, access.api_key, http) for url in access.replicas} - {None}
            if len(found) > 1:
                versions = " and ".join(sorted(map(str, found)))
                findings.problem("versions", f"the replicas run vLLM {versions}", "install one version on every node")
            how = "".join(f" vLLM {each}" for each in found if len(found) == 1) or f" {model.engine}"
            findings.ok(
                "replicas", f"{len(access.replicas)} of {model.name} began to serve with{how} in {seconds:.0f} s"
            )

    def _lost(self, since: int) -> dict[str, str]:
        """By replica: what the driver has said of those that failed."""
        return {found[1]: news for news in self._rehearsal.news[since:] if (found := _REPLICA_NEWS.match(news))}

    async def _check_rollouts(self, outcomes: list[Outcome]) -> None:
        findings, run = self._findings, await asyncio.to_thread(open_run, self._config.run.output)
        for outcome in outcomes:
            who, receipt = outcome.identity, outcome.receipt
            what, fix = (
                f"{who.task_id!r} of {who.taskset} under {who.harness}",
                _SEE_TRY.format(who.taskset, who.harness),
            )
            crash = next((mishap.cause for mishap in outcome.mishaps if mishap.kind == "crash"), None)
            if outcome.status == "failed" or receipt is None:
                findings.problem("rollout", f"{what} fails: {outcome.error}", fix)
            elif crash:
                findings.problem("rollout", f"the agent crashes on {what}: {crash}", fix)
            elif receipt.untrainable and self._mode == "serve":
                findings.problem("rollout", f"{what} cannot be trained on: {receipt.untrainable}", _SEE_LOG)
            else:
                size = f"{counted(receipt.num_turns, 'turn')} and {counted(receipt.output_tokens, 'sampled token')}"
                findings.ok("rollout", f"{what} ran for {size}")
                for mishap in outcome.mishaps:
                    findings.warn("rollout", f"in {what}: {mishap.cause}")
        self._has_step = self._mode == "serve" and await self._rehearsal.has_step()
        traces = [await asyncio.to_thread(run.trace, outcome) for outcome in outcomes]
        self._sampled = logprobs.sampled_of(filter(None, traces))
        for problem in (await asyncio.to_thread(audit, run)).problems[:1]:
            findings.problem("rollout", f"the stored rollout is not sound: {problem}", "run `rollout-farm audit` on it")

    async def _recheck(self, check: str, when: str, http: aiohttp.ClientSession) -> bool:
        """Whether every replica agrees with the stored logprobs."""
        findings, access, model = self._findings, self._rehearsal.engines["policy"], self._config.engine("policy")
        if (sampled := self._sampled) is None:
            findings.skip(check, f"{when}no stored reply has logprobs that a replica could give again")
            return False
        gaps = []
        for url in access.replicas:
            try:
                gaps.append(gap := await self._rehearsal.wait(logprobs.difference(sampled, url, model, access, http)))
            except (Failure, ApiError) as error:
                findings.problem(check, f"{when}{url} cannot read the rollout again: {describe(error)}", _SEE_LOG)
                continue
            if gap > logprobs.TOLERANCE:
                findings.problem(
                    check,
                    f"{when}the logprobs of {url} differ from the stored ones by {gap:.2f} on average",
                    "give every node the same model files; then try without quantisation, speculative decoding and "
                    "custom kernels in model.args",
                )
        if agree := bool(gaps) and len(gaps) == len(access.replicas) and max(gaps) <= logprobs.TOLERANCE:
            count, tokens = counted(len(gaps), "replica"), counted(len(sampled.logprobs), "token")
            findings.ok(check, f"{when}{count} read {tokens} again, with a mean difference of at most {max(gaps):.3f}")
        return agree

    async def _check_update(self, can_recheck: bool, http: aiohttp.ClientSession) -> None:
        """The model's own weights are the new version, so the logprobs must stay as they were."""
        rehearsal, findings, model = self._rehearsal, self._findings, self._config.engine("policy")
        if model.base_url:
            return findings.skip("weights", "the servers in model.base_url are not ours to pause and reload")
        if self._config.serve.checkpoint:
            can_recheck = False  # They were sampled under other weights than the model's own.
        if not self._has_step:
            return findings.skip("weights", "no rollout was fit for a step, and new weights need one")
        self._reporter.say("publishing the model's own weights as a new version")
        heard, replicas, started = len(rehearsal.news), rehearsal.engines["policy"].replicas, time.monotonic()
        version = self._config.serve.first_step + 1
        node = await _node_at(replicas[0], model.labels)
        call = ray.remote(publish).options(max_retries=0, **connect.on_node(node))
        try:
            size = await rehearsal.wait(connect.result(call.remote(Source(self._source.values, self._folder), version)))
        except (ConfigError, RayError) as error:
            return findings.problem("weights", connect.brief(error), _SEE_LOG)
        if not size:
            return findings.skip("weights", f"{model.name} has no .safetensors files to publish")
        gone = set(replicas) - set(rehearsal.engines["policy"].replicas)
        await rehearsal.until(lambda: len(self._lost(heard)) >= len(gone))  # The reason comes once it has ended.
        for news in (lost := self._lost(heard)).values():
            findings.problem("weights", news, _SEE_LOG)
        if not lost:
            took = f"{counted(len(replicas), 'replica')} took {size_text(size)}"
            findings.ok("weights", f"{took} in {time.monotonic() - started:.0f} s")
        if model.lora or model.plugin.takes_nccl_weights:
            findings.skip("weights", "adapters and NCCL need your trainer, so only a checkpoint was rehearsed")
        if can_recheck:
            await self._recheck("weights", "after the update, ", http)
        return None


def publish(source: Source, version: int) -> int:
    """On a replica's node, which has the model. Gives the size of what was published."""
    config = Config.load(source)
    model = config.engine("policy")
    if size := size_here(model):
        Feed(config.run.output, timeout=3 * model.start_timeout).publish(version, model_folder(model))
    return size


async def _node_at(url: str, labels: Mapping[str, str]) -> str:
    host = urlsplit(url).hostname
    nodes = [node for node in await asyncio.to_thread(connect.nodes) if node.id and node.has(labels)]
    return str(max(nodes, key=lambda node: (node.address == host, node.gpus)).id)


async def _version_of(url: str, api_key: str | None, http: aiohttp.ClientSession) -> str | None:
    """None for a server that is not vLLM."""
    timeout = aiohttp.ClientTimeout(total=60)
    with suppress(aiohttp.ClientError, OSError, KeyError):
        async with http.get(
            f"{wire.root_url(url)}/version", headers=wire.authorization(api_key), timeout=timeout
        ) as got:
            return str((await got.json())["version"]) if got.status == 200 else None
    return None
