"""The checks that run on one node, as a Ray task. They reserve nothing."""

import asyncio
import platform
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import xxhash

from rollout_farm.doctor import disks
from rollout_farm.doctor.findings import Finding, Findings
from rollout_farm.errors import ConfigError, counted
from rollout_farm.farm.ray.connect import this_host
from rollout_farm.farm.report.logs import secrets_of
from rollout_farm.farm.run_context import RunContext
from rollout_farm.runtimes.base import Owner, Runtime
from rollout_farm.runtimes.images.trial import try_images
from rollout_farm.runtimes.spec import SandboxSpec

_GPU_QUERY = ("--query-gpu=name,driver_version,memory.free,memory.total", "--format=csv,noheader,nounits")
_GPU_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Duties:
    """What the config asks of one node."""

    roles: Sequence[str] = ()
    """The models of which it may host a replica, by the keys of `Config.engines`."""
    gpus: int = 0
    """How many Ray gives out there, if those replicas take any."""
    gpus_are_idle: bool = True
    """Whether no run is known to use them."""
    takes_weights: bool = False
    sandboxes: Mapping[str, Sequence[SandboxSpec]] = field(default_factory=dict)
    """By taskset: those of its first tasks."""


@dataclass(frozen=True, slots=True)
class NodeReport:
    versions: str
    findings: list[Finding]


def versions() -> str:
    """Two builds of one release differ in the digest of their code."""
    root, digest = Path(__file__).parents[1], xxhash.xxh3_64()
    for file in sorted(root.rglob("*.py")):
        digest.update(file.read_bytes())
    python = ".".join(platform.python_version_tuple()[:2])
    return f"rollout-farm {version('rollout-farm')} ({digest.hexdigest()[:8]}), Python {python}, Ray {version('ray')}"


def examine_node(run_context: RunContext, duties: Duties, has_storage: bool) -> NodeReport:
    """`has_storage` is false where the driver itself could not write to the run's storage."""
    findings, secrets = Findings(), set[str]()
    if has_storage:
        with findings.trying("storage", "give the node the driver's file system, or credentials for the bucket"):
            run_context.check_shared(this_host())
            findings.ok("storage", "reads what the driver wrote, and writes and deletes beside it")
    with findings.trying("config", "give the node the files and packages that the config names"):
        config = run_context.config()
        secrets = secrets_of(config, run_context.source.values)
        for role in duties.roles:
            with findings.trying("versions", "install the engine on the node, or keep replicas off it with labels"):
                config.engine(role).plugin.check_installed()
        if duties.gpus:
            check_gpus(max(config.engine(role).plugin.gpu_memory_share for role in duties.roles), duties, findings)
        needs = disks.needs_of_models(config, duties.roles, duties.takes_weights, findings)
        for label, specs in duties.sandboxes.items():
            with findings.trying("images", "mend that on the node, or keep sandboxes off it with workers.labels"):
                asyncio.run(_start_sandbox(config.of(label).runtime, specs, Owner(run_context.run_id, "doctor")))
                findings.ok("images", f"a sandbox of {label} starts in {config.of(label).runtime.id}")
                needs += disks.needs_of_images(config.of(label), len({spec.image or spec.build for spec in specs}) > 1)
        disks.check_room(needs, findings)
    return NodeReport(versions(), findings.without(secrets))


def check_gpus(share: float, duties: Duties, findings: Findings) -> None:
    if not (program := shutil.which("nvidia-smi")):
        findings.skip("gpus", "the node has no nvidia-smi, so only a replica's start shows whether its GPUs work")
        return
    try:
        answer = subprocess.run([program, *_GPU_QUERY], capture_output=True, text=True, timeout=_GPU_SECONDS)
    except subprocess.TimeoutExpired:
        findings.problem("gpus", f"nvidia-smi does not answer in {_GPU_SECONDS} s", "restart or replace the node")
        return
    if answer.returncode:
        said = " ".join((answer.stdout + answer.stderr).split())
        findings.problem("gpus", f"nvidia-smi fails: {said:.300}", "mend the NVIDIA driver, or replace the node")
        return
    gpus = [line.rsplit(", ", 3) for line in answer.stdout.splitlines() if line.count(", ") >= 3]
    # MIG slices and unified memory report no figures.
    memory = [(int(free), int(total)) for _, _, free, total in gpus if free.isdecimal() and total.isdecimal()]
    taken = sum(free < share * total for free, total in memory)
    if len(gpus) < duties.gpus:
        findings.problem(
            "gpus",
            f"Ray gives out {counted(duties.gpus, 'GPU')}, but nvidia-smi shows {len(gpus)}",
            "give Ray's container every GPU, or replace a node that has lost one",
        )
    elif duties.gpus_are_idle and len(gpus) - taken < duties.gpus:
        findings.problem(
            "gpus",
            f"a replica needs {share:.0%} of a GPU's memory, and a program outside Ray holds more on {taken} of them",
            "end the programs that nvidia-smi lists",
        )
    else:
        findings.ok("gpus", f"{len(gpus)} of {gpus[0][0]}, with driver {gpus[0][1]}")


async def _start_sandbox(runtime: Runtime, specs: Sequence[SandboxSpec], owner: Owner) -> None:
    """The first whose image can be had, since a run sets aside a task whose image is missing."""
    await runtime.probe()
    problems = []
    for spec in specs:
        if problem := await try_images(runtime, spec, owner):
            problems.append(problem)
            continue
        async with runtime.open(spec, owner) as sandbox:
            await sandbox.exec("true")
        return
    raise ConfigError(problems[0])
