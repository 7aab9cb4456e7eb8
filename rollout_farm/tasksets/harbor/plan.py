"""A task folder, worked out into stages. A task without steps is one stage."""

from dataclasses import dataclass
from pathlib import Path

from rollout_farm.errors import ConfigError
from rollout_farm.runtimes.spec import Network, SandboxSpec
from rollout_farm.tasksets.harbor.files import as_unix, read_instruction, selected
from rollout_farm.tasksets.harbor.manifest import Artifact, Collect, Environment, Healthcheck, Manifest, Step
from rollout_farm.tasksets.harbor.needs import find_needs
from rollout_farm.tasksets.harbor.pass_check import PassCheck, find_pass_check
from rollout_farm.tasksets.harbor.script import with_private_reward
from rollout_farm.tasksets.harbor.variables import HostVariables


@dataclass(frozen=True, slots=True)
class Overrides:
    """What the config changes in every task."""

    image: str | None
    force_build: bool
    timeout_multiplier: float
    verifier_timeout: float | None


@dataclass(frozen=True, slots=True)
class SandboxPlan:
    """A sandbox, and what makes it ready. Its `spec.env` still has `${NAME}` in it."""

    spec: SandboxSpec
    files: Path | None
    """A folder to copy to the workdir of a prebuilt image."""
    healthcheck: Healthcheck | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Grading:
    tests: tuple[Path, ...]
    """The folders of tests to upload. Empty where the verifier's image holds them."""
    reads_json: bool
    """False if the tests speak of reward.txt alone: then a reward.json is not theirs."""
    private_script: bytes | None
    """A copy of test.sh that writes its reward where other processes do not find it."""
    pass_check: PassCheck | None
    timeout: float
    user: str | None
    env: dict[str, str]
    network: Network
    separate: SandboxPlan | None
    collect: tuple[Collect, ...]
    artifacts: tuple[Artifact, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    name: str
    instruction: str
    timeout: float | None
    user: str | None
    network: Network
    workdir: Path | None
    healthcheck: Healthcheck | None
    solution: Path
    grading: Grading
    min_reward: dict[str, float]


@dataclass(frozen=True, slots=True)
class Plan:
    folder: Path
    manifest: Manifest
    sandbox_plan: SandboxPlan
    stages: tuple[Stage, ...]


def make_plan(folder: Path, manifest: Manifest, overrides: Overrides, variables: HostVariables) -> Plan:
    if (folder / "trajectory.json").exists() or any(folder.glob("steps/*/trajectory.json")):
        raise ConfigError("trajectory.json (an earlier conversation) cannot be given to an agent")
    stages = tuple(_stage(folder, manifest, step, overrides) for step in manifest.steps or [None])
    environment = manifest.environment
    image, scripts = _image(folder, manifest, overrides), [stage.solution / "solve.sh" for stage in stages]
    scripts += [tests / "test.sh" for stage in stages if not stage.grading.separate for tests in stage.grading.tests]
    sandbox_plan = _sandbox_plan(folder / "environment", environment, image, overrides, scripts)
    network = {"setup": environment.baseline, "agent": stages[0].network, "grading": environment.baseline}
    if not stages[0].grading.separate:
        network["grading"] = stages[0].grading.network
    sandbox_plan = SandboxPlan(
        sandbox_plan.spec.model_copy(update={"network": network}), sandbox_plan.files, sandbox_plan.healthcheck
    )

    variables.check("environment.env", environment.env)
    for server in environment.mcp_servers:
        variables.check(f"environment.mcp_servers.{server.name}.headers", server.headers, embedded=True)
    for stage in stages:
        grading = stage.grading
        variables.check("verifier.env", grading.env)
        variables.check("verifier.environment.env", grading.separate.spec.env if grading.separate else {})
        for service in (*(hook.service for hook in grading.collect), *(a.service for a in grading.artifacts)):
            if service != "main" and not sandbox_plan.spec.compose:
                raise ConfigError(f"service = {service!r} needs environment/docker-compose.yaml")
    return Plan(folder, manifest, sandbox_plan, stages)


def _image(folder: Path, manifest: Manifest, overrides: Overrides) -> str | None:
    build = overrides.force_build and (folder / "environment/Dockerfile").is_file()
    return overrides.image or (None if build else manifest.environment.docker_image)


def _sandbox_plan(
    folder: Path, environment: Environment, image: str | None, overrides: Overrides, scripts: list[Path]
) -> SandboxPlan:
    dockerfile, compose = (folder / "Dockerfile").is_file(), (folder / "docker-compose.yaml").is_file()
    if not compose and (other := next(folder.glob("*compose.y*ml"), None)):
        raise ConfigError(f"{other} would not be read; call it docker-compose.yaml")
    if not (image or dockerfile or compose):
        raise ConfigError(f"there is no environment.docker_image, and no Dockerfile or docker-compose.yaml in {folder}")
    spec = SandboxSpec(
        image=image,
        build=folder if dockerfile and not image else None,
        compose=folder / "docker-compose.yaml" if compose else None,
        compose_variables=_compose_variables(environment, image) if compose else {},
        entrypoint=True,
        needs=find_needs(None if image and image == overrides.image else folder / "Dockerfile", scripts),
        build_timeout=environment.build_timeout_sec * overrides.timeout_multiplier,
        build_policy=Network(mode="open"),  # A task's `network_mode` is about its running sandbox.
        cpus=environment.cpus,
        memory_mb=environment.memory_mb,
        disk_mb=environment.storage_mb or None,
        workdir=environment.workdir,
        env=environment.env,
    )
    return SandboxPlan(
        spec, folder if folder.is_dir() and not (dockerfile or compose) else None, environment.healthcheck
    )


def _compose_variables(environment: Environment, image: str | None) -> dict[str, str]:
    """Those that Harbor sets. Where it would mount a folder of the host's for logs, the services share a volume."""
    memory = environment.memory_mb and f"{environment.memory_mb}M"
    variables = {"CPUS": environment.cpus and f"{environment.cpus:g}", "MEMORY": memory, "PREBUILT_IMAGE_NAME": image}
    for name, folder in (("VERIFIER_LOGS", "verifier"), ("AGENT_LOGS", "agent"), ("ARTIFACTS", "artifacts")):
        variables |= {f"HOST_{name}_PATH": f"logs-{folder}", f"ENV_{name}_PATH": f"/logs/{folder}"}
    return {name: str(value) for name, value in variables.items() if value}


def _stage(root: Path, manifest: Manifest, declared: Step | None, overrides: Overrides) -> Stage:
    step, folder = declared or Step(name="task"), root / "steps" / declared.name if declared else root
    timeout = step.agent.timeout_sec or manifest.agent.timeout_sec
    solution = (folder if (folder / "solution").is_dir() else root) / "solution"
    workdir = folder / "workdir" if declared and (folder / "workdir").is_dir() else None
    for given in filter(None, (solution, workdir)):
        list(selected(given, root))
    minimum = step.min_reward
    return Stage(
        name=declared.name if declared else "",
        instruction=read_instruction(folder / "instruction.md", root),
        timeout=timeout and timeout * overrides.timeout_multiplier,
        user=step.agent.user or manifest.agent.user,
        network=step.agent.network or manifest.agent.network or manifest.environment.baseline,
        workdir=workdir,
        healthcheck=step.healthcheck,
        solution=solution,
        grading=_grading(root, folder, manifest, step, overrides),
        min_reward=minimum if isinstance(minimum, dict) else {} if minimum is None else {"reward": minimum},
    )


def _grading(root: Path, folder: Path, manifest: Manifest, step: Step, overrides: Overrides) -> Grading:
    own, shared = step.verifier, manifest.verifier
    tests = tuple(dict.fromkeys([root / "tests", folder / "tests"]))
    environment, separate = manifest.environment, None
    if is_separate := (own.mode or shared.mode) == "separate":
        environment = own.environment or shared.environment or environment
    network = own.network or shared.network or environment.baseline
    if is_separate:
        source, image = root / "environment", _image(root, manifest, overrides)
        candidates = [(own.environment, folder / "tests")] if folder != root else []
        for declared, candidate in (*candidates, (shared.environment, root / "tests")):
            prebuilt = declared.docker_image if declared else None
            if prebuilt or (candidate / "Dockerfile").is_file() or (candidate / "docker-compose.yaml").is_file():
                source, image, tests = candidate, prebuilt, ()
                break
        sandbox_plan = _sandbox_plan(
            source, environment, image, overrides, [each / "test.sh" for each in tests or [source]]
        )
        spec = sandbox_plan.spec.model_copy(update={"network": dict.fromkeys(("setup", "agent", "grading"), network)})
        separate = SandboxPlan(spec, sandbox_plan.files if tests else None, sandbox_plan.healthcheck)

    files = {str(path.relative_to(each)): path for each in tests for path in selected(each, root) if path.is_file()}
    if tests and "test.sh" not in files:
        raise ConfigError(f"{tests[-1] / 'test.sh'} does not exist")
    texts = {name: path.read_bytes() for name, path in files.items() if path.stat().st_size < 1 << 20}
    writers = [name for name, text in texts.items() if b"reward.txt" in text]
    reads_json = not writers or any(b"reward.json" in text or b"rewardkit" in text for text in texts.values())
    script = as_unix(texts.get("test.sh", b"")).decode("latin-1")
    private = with_private_reward(script) if writers == ["test.sh"] and not reads_json else None
    timeout = (own if "timeout_sec" in own.model_fields_set else shared).timeout_sec
    return Grading(
        tests=tests,
        reads_json=reads_json,
        private_script=private.encode("latin-1") if private else None,
        pass_check=find_pass_check(script, texts),
        timeout=overrides.verifier_timeout or timeout * overrides.timeout_multiplier,
        user=own.user or shared.user,
        env=shared.env | own.env,
        network=network,
        separate=separate,
        collect=shared.collect + own.collect,
        artifacts=manifest.artifacts + step.artifacts,
    )
