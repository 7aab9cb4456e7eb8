import json
import pickle
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import read_source
from rollout_farm.errors import ConfigError, Failure
from rollout_farm.tasksets.harbor.files import selected
from rollout_farm.tasksets.harbor.sources import checkout
from rollout_farm.tasksets.task import Refused
from tests.tasksets.harbor.folders import EXAMPLES, ask_harbor, harbor, tasks_in, write_task

OLD = """
version = "1.0"
difficulty = "unknown to Harbor, like the next"
[agent]
timeout = 5
timeout_sec = 900
[verifier]
env = { JUDGE = "${JUDGE:-strict}" }
[environment]
docker_image = "mine:1"
memory = "1.5G"
storage = "10240m"
allow_internet = false
cpus = 1
"""
EVERYTHING = """
schema_version = "1.4"
source = "here"
artifacts = ["/app/out", { source = "/data", destination = "d", exclude = ["*.tmp"], service = "db" }]
[task]
name = "org/everything"
authors = [{ name = "Nobody" }]
[metadata]
anything = { at = "all" }
[agent]
user = 1000
network_mode = "allowlist"
allowed_hosts = ["Example.COM.", "*.example.org", "192.0.2.0/24", "2001:DB8:0::1"]
[verifier]
timeout_sec = 30
user = "root"
collect = [{ command = "dump", service = "db" }]
environment = { docker_image = "judge:1", memory = "512M", allow_internet = false }
[environment]
os = "Linux"
cpus = 0.5
memory_mb = 256
gpus = 0
build_timeout_sec = 60
workdir = "/work"
skills_dir = "/skills"
allow_internet = false
network_mode = "public"
env = { A = "b" }
healthcheck = { command = "true", retries = 5 }
mcp_servers = [
  { name = "a", url = "http://db/sse", note = "x" },
  { name = "b", transport = "http", url = "http://db/mcp", headers = { X-Mode = "x" } },
  { name = "c", transport = "stdio", command = "serve", args = ["-v"] },
]
"""
STEPS = """
multi_step_reward_strategy = "final"
agent = { timeout_sec = 10, user = "a", network_mode = "no-network" }
verifier = { environment_mode = "separate" }
[[steps]]
name = "one"
agent = { timeout_sec = 20, network_mode = "public" }
verifier = { environment_mode = "shared", network_mode = "no-network" }
[[steps]]
name = "two"
[[steps]]
name = "three"
"""

HARBORS_VIEW = """
from harbor.models.task.task import Task
from harbor.models.task.verifier_mode import resolve_verifier_environment_definition
from harbor.trial.network_policy import _explicit_phase_policy
def policy(p):
    return [{"public": "open", "no-network": "none"}.get(p.network_mode.value, "allowlist"), p.allowed_hosts]
answer = []
for folder in given:
    task = Task(folder)
    config, env = task.config, task.config.environment
    stages = []
    for step in config.steps or [None]:
        apart = resolve_verifier_environment_definition(config, task.paths, step)
        agent = step.agent if step else config.agent
        user = agent.user or config.agent.user
        baseline = (apart.config if apart else env).resolve_baseline()
        stages.append([
            task.step_instruction(step.name) if step else task.instruction,
            agent.timeout_sec or config.agent.timeout_sec,
            user and str(user),
            policy(_explicit_phase_policy(config, step, "agent") or env.resolve_baseline()),
            policy(_explicit_phase_policy(config, step, "verifier") or baseline),
            apart and [apart.config.docker_image, apart.config.memory_mb, apart.bundled_tests],
            config.verifier.env | (step.verifier.env if step else {}),
        ])
    tests = task.paths.tests_dir
    answer.append({
        "name": task.name,
        "sandbox": [env.docker_image, env.cpus, env.memory_mb, env.workdir, env.env, env.build_timeout_sec],
        "others": [env.storage_mb, env.skills_dir, config.verifier.timeout_sec],
        "healthcheck": env.healthcheck and env.healthcheck.model_dump(),
        "servers": [[s.name, s.transport, s.url, s.command, s.args, s.headers] for s in env.mcp_servers],
        "stages": stages,
        "tests": sorted(str(p) for p in tests.rglob("*") if p.is_file() and not task.file_filter.is_excluded(p)),
    })
"""


def our_view(task):
    manifest, spec, folder = task.plan.manifest, task.sandbox, task.plan.folder
    env = manifest.environment
    stages = [
        [
            stage.instruction,
            stage.timeout,
            stage.user,
            [stage.network.mode, stage.network.hosts],
            [stage.grading.network.mode, stage.grading.network.hosts],
            (apart := stage.grading.separate) and [apart.spec.image, apart.spec.memory_mb, not stage.grading.tests],
            stage.grading.env,
        ]
        for stage in task.plan.stages
    ]
    view = {
        "name": task.info["name"],
        "sandbox": [spec.image, spec.cpus, spec.memory_mb, spec.workdir, spec.env, spec.build_timeout],
        "others": [env.storage_mb, env.skills_dir, manifest.verifier.timeout_sec],
        "healthcheck": env.healthcheck and env.healthcheck.model_dump(),
        "servers": [[s.name, s.transport, s.url, s.command, s.args, s.headers] for s in env.mcp_servers],
        "stages": stages,
        "tests": sorted(str(path) for path in selected(folder / "tests", folder) if path.is_file()),
    }
    return json.loads(json.dumps(view))


@pytest.mark.heavy
def test_our_loader_agrees_with_harbors_own(tmp_path):
    ignoring = {"tests/.harborignore": "*.log\nskip/\n", "tests/a.log": "", "tests/skip/b": ""}
    ignoring |= {"tests/in/.harborignore": "!keep.log\n", "tests/in/keep.log": "", "tests/in/drop.log": ""}
    write_task(tmp_path / "bare", files=ignoring)
    write_task(tmp_path / "old", OLD, files={"instruction.md": "<!-- a CANARY -->\n# canary 2\n\n  Go.\n# canary\n"})
    write_task(tmp_path / "everything", EVERYTHING, files={"environment/docker-compose.yaml": "services: {}"})
    steps = {f"steps/{name}/instruction.md": f"Step {name}" for name in ("one", "two", "three")}
    write_task(tmp_path / "steps", STEPS, files=steps | {"steps/three/tests/Dockerfile": "FROM x"})
    tasks = tasks_in(tmp_path, path=".") + tasks_in(EXAMPLES, path=".")
    assert len(tasks) == 7
    assert [our_view(task) for task in tasks] == ask_harbor(HARBORS_VIEW, [str(task.plan.folder) for task in tasks])


@pytest.mark.parametrize(
    ("toml", "files", "said"),
    [
        ("[agent", {}, r"task.toml: .*line 1|task.toml: .*end of document"),
        ("verifier.timeout_sec = -1", {}, "verifier.timeout_sec: input should be greater than 0"),
        ("environment.memory = 2", {}, "memory must be a size such as '2G'"),
        ("environment = { memory = '1G', memory_mb = 5 }", {}, "memory and memory_mb disagree"),
        ("environment.gpus = 1", {}, "environment.gpus: sandboxes have no accelerators"),
        ("environment.os = 'windows'", {}, "environment.os: only Linux"),
        ("agent.allowed_hosts = ['a.org']", {}, "agent: allowed_hosts needs network_mode"),
        ("agent = { network_mode = 'allowlist', allowed_hosts = ['a.org:80'] }", {}, "agent.allowed_hosts.0: "),
        ("environment.mcp_servers = [{ name = 'a' }]", {}, "mcp_servers.0: the transport 'sse' needs `url`"),
        ("artifacts = ['../x']", {}, "artifacts.0.source: "),
        ("artifacts = [{ source = '/x', service = 'db' }]", {}, "service = 'db' needs"),
        ("steps = [{ name = '..' }]", {}, "steps.0.name: "),
        ("steps = [{ name = 'a' }]", {}, "steps/a/instruction.md could not be read"),
        ("verifier.env.KEY = '${SECRET}'", {}, "verifier.env.KEY asks for the host's variable SECRET; add it to"),
        (None, {}, "task.toml could not be read"),
        ("", {"trajectory.json": "{}"}, "trajectory.json"),
        ("", {"tests/test.sh": None}, "tests/test.sh does not exist"),
        ("", {"environment/Dockerfile": None}, "no environment.docker_image, and no Dockerfile"),
        ("", {"environment/compose.yml": ""}, "call it docker-compose.yaml"),
        ("", {"instruction.md": "# canary\n"}, "instruction.md is empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_task_and_key(tmp_path, toml, files, said):
    write_task(tmp_path / "broken", toml, files=files)
    write_task(tmp_path / "fine")
    broken, fine = harbor(tmp_path, path=".").tasks()
    assert isinstance(broken, Refused) and not isinstance(fine, Refused)
    assert broken.id == "broken" and re.search(said, broken.cause)


def test_the_example_config_gives_the_example_tasks_to_an_agent():
    config = Config.load(read_source(EXAMPLES.with_suffix(".toml")))
    [taskset], [harness] = config.tasksets, config.harnesses
    harness.check(config.runtime, has_tools=False)
    built = {task.id: config.runtime.resolve(task.sandbox).build for task in taskset.tasks()}
    assert built == {name: EXAMPLES / name / "environment" for name in ("fix-median", "hello-file", "two-steps")}


def test_a_link_cannot_carry_a_file_of_the_hosts_into_a_sandbox(tmp_path):
    (tmp_path / "private").write_text("")
    (write_task(tmp_path / "task") / "tests/data").symlink_to(tmp_path / "private")
    with pytest.raises(ConfigError, match="tests/data is a link that leads out of its task"):
        tasks_in(tmp_path, path="task")


def test_files_saved_on_windows_give_the_same_task(tmp_path):
    files = {
        "task.toml": OLD.replace("\n", "\r\n").encode("utf-8-sig"),
        "instruction.md": "Do it.\r\n".encode("utf-16"),
    }
    [clean], [saved] = (
        tasks_in(write_task(tmp_path / n, OLD, files=f), path=".") for n, f in [("a", {}), ("b", files)]
    )
    assert (saved.prompt, saved.plan.manifest) == (clean.prompt, clean.plan.manifest)


def test_overrides_apply_and_change_the_digest(tmp_path):
    write_task(tmp_path, OLD + "gpus = 1")
    base = {"path": ".", "ignore_keys": ["environment.gpus"]}
    [plain], [changed] = tasks_in(tmp_path, **base), tasks_in(tmp_path, **base, timeout_multiplier=2, force_build=True)
    stage = changed.plan.stages[0]
    assert (stage.timeout, stage.grading.timeout, changed.sandbox.build_timeout) == (1800, 1200, 1200)
    assert (plain.sandbox.image, changed.sandbox.image) == ("mine:1", None)
    assert changed.sandbox.build == tmp_path / "environment"
    assert changed.digest() != plain.digest()


def test_a_task_follows_its_content_to_a_node_that_keeps_it_elsewhere(tmp_path):
    write_task(tmp_path / "driver/tasks/a")
    shutil.copytree(tmp_path / "driver", tmp_path / "node")
    [task] = pickle.loads(pickle.dumps(tasks_in(tmp_path / "driver", path="tasks")))
    local = harbor(tmp_path / "node", path="tasks").localize(task)
    assert local.sandbox.build == tmp_path / "node/tasks/a/environment"
    assert task.digest() == local.digest() == tasks_in(tmp_path / "node", path="tasks")[0].digest()

    (tmp_path / "node/tasks/a/tests/test.sh").write_text("edited")
    assert task.digest() != tasks_in(tmp_path / "node", path="tasks")[0].digest()
    with pytest.raises(Failure, match="not those that the run began with"):
        harbor(tmp_path / "node", path="tasks").localize(task)


def test_only_allowed_host_variables_reach_a_task_and_only_on_its_node(tmp_path, monkeypatch):
    write_task(tmp_path, "environment.env = { A = '${ALLOWED}', B = '${PRIVATE:-default}', C = 'x${PRIVATE}' }")
    monkeypatch.setenv("ALLOWED", "s3cret-value")
    monkeypatch.setenv("PRIVATE", "never")
    taskset = harbor(tmp_path, path=".", host_env=["ALLOWED"])
    [task] = taskset.tasks()
    assert taskset.localize(task).sandbox.env == {"A": "s3cret-value", "B": "default", "C": "x${PRIVATE}"}
    assert b"s3cret" not in pickle.dumps((task, taskset))
    monkeypatch.delenv("ALLOWED")
    with pytest.raises(Failure, match="needs the variable ALLOWED"):
        taskset.localize(task)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Two commits of two tasks. Gives the id of the first."""
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "cache"))
    git = ["git", "-C", tmp_path / "repo", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    local = [{"name": "own", "version": "1", "tasks": [{"name": "b", "path": "tasks/b"}]}]
    for words in ("old", "new"):
        for name in "ab":
            write_task(tmp_path / "repo/tasks" / name, files={"instruction.md": f"{words} {name}"})
        (tmp_path / "repo/registry.json").write_text(json.dumps(local))
        for command in (["init"], ["add", "."], ["commit", "-m", words], ["tag", words]):
            subprocess.run([*git, *command], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "old"], text=True).strip()


def prompts(folder, **values):
    return [task.prompt for task in tasks_in(folder, **values)]


@pytest.mark.heavy
def test_tasks_come_from_a_git_repository(tmp_path, repository):
    assert prompts(tmp_path, git="repo") == ["new a", "new b"]
    assert prompts(tmp_path, git="repo", ref="old", exclude=["a*"]) == ["old b"]
    assert prompts(tmp_path, git="repo", ref=repository[:8], subfolder="tasks/a") == ["old a"]
    assert prompts(tmp_path, git="repo", dataset="own") == ["new b"]
    with pytest.raises(ConfigError, match="'nope' could not be fetched from"):
        prompts(tmp_path, git="repo", ref="nope")
    with pytest.raises(ConfigError, match="include = 'c' matches none of a, b"):
        prompts(tmp_path, git="repo", include=["c"])

    [task] = tasks_in(tmp_path, git="repo", ref="old", include=["a"])
    shutil.rmtree(tmp_path / "cache")
    checkout.cache_clear()
    local = harbor(tmp_path, git="repo", ref="old").localize(task)
    assert (task.origin.commit, (local.plan.folder / "instruction.md").read_text()) == (repository, "old a")


def test_a_task_without_a_network_is_still_built_with_one(tmp_path):
    write_task(tmp_path / "task", "environment.network_mode = 'no-network'")
    [task] = tasks_in(tmp_path, path="task")
    assert (task.sandbox.build_policy.mode, task.sandbox.network["setup"].mode) == ("open", "none")


def test_the_values_of_host_env_are_the_tasksets_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "s3cret-value")
    monkeypatch.setenv("FLAG", "1")
    assert harbor(tmp_path, path=".", host_env=["KEY", "FLAG", "UNSET"]).secrets() == {"KEY": "s3cret-value"}


def test_tasks_come_from_a_registry_on_disk_or_on_the_web(tmp_path, repository):
    task = {"name": "a", "git_url": str(tmp_path / "repo"), "path": "tasks/a"}
    datasets = [
        {"name": "bench", "version": "2.0", "tasks": [task | {"git_commit_id": repository}]},
        {"name": "bench", "version": "10.0", "tasks": [task]},
    ]
    (tmp_path / "registry.json").write_text(json.dumps(datasets))
    assert prompts(tmp_path, registry="registry.json", dataset="bench") == ["new a"]
    assert prompts(tmp_path, registry="repo/registry.json", dataset="own@1") == ["new b"]
    with pytest.raises(ConfigError, match=r"no dataset 'bench@3'; it has bench@2\.0, bench@10\.0"):
        prompts(tmp_path, registry="registry.json", dataset="bench@3")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert prompts(tmp_path, registry=f"{url}/registry.json", dataset="bench@2.0") == ["old a"]
            with pytest.raises(ConfigError, match=r"could not be read .*404"):
                prompts(tmp_path, registry=f"{url}/missing.json", dataset="bench")
        finally:
            server.shutdown()
