"""The files in clusters/, checked without launching anything. Each validator also gets a broken copy."""

import json
import re
import shlex
import socket
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from docker.auth import load_config

from rollout_farm.config.config import Config
from rollout_farm.config.source import read_source
from rollout_farm.errors import ConfigError
from rollout_farm.farm.scheduler.placement import Need, Placement
from rollout_farm.runtimes.spec import SandboxSpec
from tests.needs import TOOLS, need

ROOT = Path(__file__).parents[2]
CLUSTERS = ROOT / "clusters"
GLM = CLUSTERS / "glm-4.5-air-scaleswe.toml"
TERMINAL_BENCH = ROOT / "examples/terminal-bench.toml"
CHECKS = TOOLS / "cluster-checks"
RAY_UP = ["aws.yaml", "gcp.yaml", "machines.yaml"]
CLOUDS = RAY_UP[:2]
MODEL_BYTES = 221e9
BYTES_PER_TOKEN = 9 + 45 * 8
"""Its id, logprob and masks, and eight experts in each of 45 layers."""
QUIET = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
}

# Ray's command line imports Ray Serve.
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")


def text(name, old="", new=""):
    """A file's text, or with `old` and `new` a broken copy."""
    whole = (CLUSTERS / name).read_text()
    assert old in whole
    return whole.replace(old, new)


def cluster(name, *damage):
    # Through JSON, so that no two parts are one object as YAML's anchors make them.
    return json.loads(json.dumps(next(yaml.safe_load_all(text(name, *damage)))))


def farm(*overrides, path=GLM):
    return Config.load(read_source(path, overrides))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*arguments):
        pytest.fail(f"a check tried to use the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture(scope="module")
def tools():
    need((CHECKS / "installed").exists(), "the validators of .ci/install-cluster-checks")


@pytest.fixture(scope="module")
def ask(tools):
    def ask(validator, document):
        print(json.dumps([validator, document]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    command = [CHECKS / "venv/bin/python", Path(__file__).with_name("validators.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield ask


@pytest.fixture
def shellcheck(tools):
    command = [CHECKS / "shellcheck/bin/shellcheck", "--shell=bash", "--format=gcc", "-"]
    return lambda script: subprocess.run(command, input=script, capture_output=True, text=True).stdout


@pytest.fixture
def image_env(ask):
    pairs = [words for name, words in ask("dockerfile", text("Dockerfile")) if name == "ENV"]
    words = [word for words in pairs for word in words if word != "="]
    return dict(zip(words[::2], words[1::2], strict=True))


def prepared(config):
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(config := prepare_config(config))
    return config


def commands(config):
    return [command for key, value in config.items() if key.endswith("_commands") for command in value]


def start_flags(words):
    """The flags of `ray start`, as Ray's own parser reads them."""
    from ray.scripts.scripts import start

    return start.make_context("start", list(words)).params


def starts(config):
    return [start_flags(shlex.split(line)[2:]) for line in commands(config) if line.startswith("ray start")]


def groups(job):
    spec = job["spec"]["rayClusterSpec"]
    return {"head": spec["headGroupSpec"]} | {group["groupName"]: group for group in spec["workerGroupSpecs"]}


def pod_problems(ask, job):
    wrapper = {"apiVersion": "v1", "kind": "PodTemplate"}
    return [p for group in groups(job).values() for p in ask("kubernetes", wrapper | {"template": group["template"]})]


def flag_labels(flag):
    from ray._private.label_utils import parse_node_labels_string

    return parse_node_labels_string(flag)


@pytest.mark.heavy
@pytest.mark.parametrize("name", RAY_UP)
def test_ray_accepts_the_cluster_and_installs_nothing_over_the_image(name):
    config = prepared(cluster(name))
    assert config["auth_mode"] == "token"
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    head, worker = starts(config)
    assert head["head"] and head["dashboard_host"] == "127.0.0.1"
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("aws.yaml", "worker_run_options", "run_options", "run_options"),
        ("aws.yaml", "max_workers: 14", "max_workers: 5", "max_workers"),
        ("gcp.yaml", "head_node_type: head", "head_node_type: boss", "head_node_type"),
        ("machines.yaml", "auth_mode: token", "auth_mode: tokens", "tokens"),
        ("machines.yaml", "--labels=", "--tags=", "--tags"),
    ],
)
def test_ray_refuses_a_broken_cluster(name, old, new, complaint):
    config = cluster(name, old, new)
    with pytest.raises(Exception, match=complaint):
        starts(prepared(config))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "validator", "old", "new"),
    [
        ("aws.yaml", "ec2", "HttpTokens", "HttpToken"),
        ("aws.yaml", "ec2", "p5en.48xlarge", "p5en.96xlarge"),
        ("gcp.yaml", "compute_engine", "diskSizeGb", "diskSize"),
        ("gcp.yaml", "compute_engine", "RESERVATION_BOUND", "RESERVED"),
    ],
)
def test_the_cloud_schema_accepts_every_node_but_not_a_broken_one(ask, name, validator, old, new):
    def problems(config):
        return [p for kind in config["available_node_types"].values() for p in ask(validator, kind["node_config"])]

    assert problems(cluster(name)) == []
    assert new in " ".join(problems(cluster(name, old, new)))


@pytest.mark.heavy
def test_kubernetes_accepts_the_pods_and_the_policy_but_not_broken_ones(ask):
    assert pod_problems(ask, cluster("kuberay.yaml")) == []
    assert "sharePids" in pod_problems(ask, cluster("kuberay.yaml", "shareProcessNamespace", "sharePids"))[0]
    _, policy = yaml.safe_load_all(text("kuberay.yaml"))
    assert ask("kubernetes", policy) == []
    _, policy = yaml.safe_load_all(text("kuberay.yaml", "policyTypes", "kinds"))
    assert "kinds" in ask("kubernetes", policy)[0]


@pytest.mark.heavy
def test_the_ray_job_runs_the_config_on_this_ray_with_a_token():
    job = cluster("kuberay.yaml")
    spec = job["spec"]["rayClusterSpec"]
    assert spec["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    assert spec["authOptions"] == {"mode": "token"}
    for group in groups(job).values():
        assert start_flags(f"--{flag}={value}" for flag, value in group["rayStartParams"].items())
        pod = group["template"]["spec"]
        mounts = {m["name"]: m["mountPath"] for c in pod["containers"] for m in c["volumeMounts"]}
        assert set(mounts) <= {volume["name"] for volume in pod["volumes"]}
        assert job["spec"]["entrypoint"] == f"rollout-farm serve {mounts['config']}/{GLM.name}"


@pytest.mark.heavy
def test_docker_parses_the_dockerfile_but_not_a_broken_one(ask, shellcheck):
    instructions = ask("dockerfile", text("Dockerfile"))
    assert instructions[0][0] == "FROM"
    assert shellcheck("\n".join(words[0] for name, words in instructions if name == "RUN")) == ""
    assert "unknown" in ask("dockerfile", text("Dockerfile", "apt-get update \\", "apt-get update"))

    copied = {source for name, words in instructions if name == "COPY" for source in words[:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert copied == {"pyproject.toml", "rollout_farm", project["readme"], *project.get("license-files", ())}
    assert re.search(r"/opt/source\[(\w+)\]", text("Dockerfile"))[1] in project["optional-dependencies"]


@pytest.mark.heavy
def test_shellcheck_accepts_every_command_but_not_a_broken_one(shellcheck):
    for name in RAY_UP:
        assert shellcheck("\n".join(commands(cluster(name)))) == ""
    assert shellcheck(text("slurm.sh")) == ""
    assert "SC1046" in shellcheck("\n".join(commands(cluster("gcp.yaml", "; fi", ""))))
    assert "SC2068" in shellcheck(text("slurm.sh", '"${@:3}"', "${@:3}"))


@pytest.mark.heavy
def test_every_node_has_a_token_reports_nothing_and_leaves_time_to_commit(image_env):
    assert QUIET.items() <= image_env.items()
    assert QUIET.items() <= dict(re.findall(r"^export (\w+)=(.*)$", text("slurm.sh"), re.MULTILINE)).items()
    from rollout_farm.farm.ray.worker_pool import _CLOSE_SECONDS

    # The driver waits that long for its workers to halt, and again for its actors to close.
    assert int(image_env["RAY_JOB_STOP_WAIT_TIME_S"]) > 2 * _CLOSE_SECONDS
    assert int(re.search(r"#SBATCH --signal=B:TERM@(\d+)", text("slurm.sh"))[1]) > 2 * _CLOSE_SECONDS


@pytest.mark.heavy
def test_the_bootstrap_file_keeps_ray_from_asking_metadata_addresses(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib

    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(True) or "unknown")
    for name in ("Dockerfile", "slurm.sh"):
        (tmp_path / name).write_text(re.search(r"echo '(.*)' >(/root|~)/ray_bootstrap_config.yaml", text(name))[1])
        usage_lib.get_cluster_config_to_report(str(tmp_path / name))
    assert not asked
    usage_lib.get_cluster_config_to_report(str(tmp_path / "missing"))
    assert asked


@pytest.mark.heavy
@pytest.mark.parametrize("name", RAY_UP)
def test_a_sandbox_node_shares_pids_and_paths_with_its_engine(name, image_env):
    config = cluster(name)
    own = config.get("available_node_types", {}).get("sandboxes", config)["docker"]["worker_run_options"]
    options = [*config["docker"]["run_options"], *own]
    assert len(options) == len(set(options))  # Docker refuses a mount that is given twice.
    paths = ["/var/run/docker.sock", "/tmp/ray", image_env["ROLLOUT_FARM_CACHE"]]
    assert {"--privileged", "--pid=host", *(f"--volume={path}:{path}" for path in paths)} <= set(options)


@pytest.mark.heavy
def test_a_sandbox_pod_shares_pids_and_paths_with_its_engine(image_env):
    pod = groups(cluster("kuberay.yaml"))["sandboxes"]["template"]["spec"]
    (engine,), (ray,) = pod["initContainers"], pod["containers"]
    assert pod["shareProcessNamespace"] and ray["securityContext"]["privileged"]
    host = {variable["name"]: variable["value"] for variable in ray["env"]}["DOCKER_HOST"]
    assert engine["args"] == ["dockerd", f"--host={host}"]
    shared = {mount["mountPath"] for mount in ray["volumeMounts"] if mount in engine["volumeMounts"]}
    assert shared == {str(Path(host.removeprefix("unix://")).parent), "/tmp", image_env["ROLLOUT_FARM_CACHE"]}


@pytest.mark.heavy
def test_every_gpu_node_has_a_volume_for_the_model_and_for_one_version_of_its_weights(image_env):
    folders = {f"{image_env['HOME']}/.cache", image_env["ROLLOUT_FARM_CACHE"]}
    for name in RAY_UP:
        volumes = [option for option in cluster(name)["docker"]["run_options"] if option.startswith("--volume=")]
        assert folders <= {volume.rpartition(":")[2] for volume in volumes}
    pod = groups(cluster("kuberay.yaml"))["inference"]["template"]["spec"]
    mounts = [mount for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] in folders]
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] in {mount["name"] for mount in mounts}]
    size = volume["ephemeral"]["volumeClaimTemplate"]["spec"]["resources"]["requests"]["storage"]
    assert len({mount["subPath"] for mount in mounts}) == 2 and int(size.removesuffix("Gi")) * 2**30 > 2 * MODEL_BYTES


@pytest.mark.parametrize("name", RAY_UP)
def test_the_keys_reach_rays_container_and_a_machine_without_them_does_not_start(name, tmp_path):
    config, line = cluster(name), f"{farm().runtime.registries['docker.io'].password_env}=secret\n"
    assert "--env-file=$HOME/rollout-farm.env" in config["docker"]["run_options"]
    (command,) = [each for each in config["initialization_commands"] if "rollout-farm.env" in each]

    def run(store):
        script = f"aws() {{ {store}; }}; gcloud() {{ {store}; }}; {command}"
        return subprocess.run(["bash", "-c", script], env={"HOME": str(tmp_path)}, capture_output=True).returncode

    assert run("false") != 0
    if name not in CLOUDS:
        (tmp_path / "rollout-farm.env").write_text(line)
    assert run(f"echo {line.strip()}") == 0 and (tmp_path / "rollout-farm.env").read_text() == line


def test_every_pod_gets_the_keys_and_a_container_on_aws_can_log_in_to_ecr(tmp_path):
    for group in groups(cluster("kuberay.yaml")).values():
        assert group["template"]["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "rollout-farm-keys"}}]
    subprocess.run(["bash", "-c", cluster("aws.yaml")["worker_start_ray_commands"][0]], env={"HOME": str(tmp_path)})
    assert load_config(str(tmp_path / ".docker/config.json")).get_credential_store("YOUR_REGISTRY") == "ecr-login"
    assert " amazon-ecr-credential-helper " in text("Dockerfile")


def test_the_config_bounds_a_reply_and_has_room_for_the_steps_that_may_be_unread():
    config = farm()
    assert config.sampling.max_tokens <= config.model.context_window / 8
    tokens = config.shards.groups_per_step * config.run.group_size * config.model.context_window
    assert config.serve.max_unread_mb * 2**20 > (config.serve.steps_ahead + 1) * tokens * BYTES_PER_TOKEN


@pytest.mark.parametrize("name", CLOUDS)
def test_the_config_fills_five_gpu_nodes_and_its_sandboxes_fit_the_rest(name):
    config, whole = farm(), cluster(name)
    kinds = whole["available_node_types"].values()
    assert whole["max_workers"] == sum(kind.get("max_workers", 0) for kind in kinds)
    gpus = [kind for kind in kinds if kind["resources"].get("GPU") for _ in range(kind["min_workers"])]
    serving = [kind for kind in gpus if config.model.labels.items() <= kind["labels"].items()]
    assert len(gpus) == 6
    assert [kind["resources"]["GPU"] for kind in serving] == [config.model.tensor_parallel] * config.model.replicas
    assert len(serving) == 5

    (kind,) = [kind for kind in kinds if config.workers.labels.items() <= kind.get("labels", {}).items()]
    node = Need(kind["resources"]["CPU"], kind["resources"]["memory"] / 2**20)
    placement = Placement(config.workers, config.proxy.rollouts, config.run.concurrency)
    placement.node_sizes = [node]
    placement.rebalance({Need(config.tasksets[0].cpus, config.tasksets[0].memory_mb): config.run.concurrency}, 0)
    (block,) = {worker.block for worker in placement.workers}
    per_node = min(node.cpus // block.cpus, node.memory_mb // block.memory_mb)
    assert len(placement.workers) <= per_node * kind["max_workers"]


@pytest.mark.heavy
def test_the_other_clusters_have_the_labels_that_the_config_asks_for():
    config = farm()
    pods = groups(cluster("kuberay.yaml"))
    assert (pods["inference"]["labels"], pods["sandboxes"]["labels"]) == (config.model.labels, config.workers.labels)
    assert pods["inference"]["minReplicas"] == config.model.replicas
    assert len(cluster("machines.yaml")["provider"]["worker_ips"]) == config.model.replicas
    assert f"#SBATCH --nodes={config.model.replicas + 1}\n" in text("slurm.sh")
    for name in ("machines.yaml", "slurm.sh"):
        head, worker = map(flag_labels, re.findall(r"--labels=(\S+)", text(name)))
        assert head == {"role": "trainer"}
        assert worker == config.model.labels | config.workers.labels


def test_slurms_overrides_let_bubblewrap_take_the_configs_tasks(monkeypatch):
    monkeypatch.setattr("rollout_farm.runtimes.bubblewrap.cgroups.find_parents", dict)  # A job's user may make none.
    overrides = re.search(r'^rollout-farm "\$1" "\$2" (.*) "', text("slurm.sh"), re.MULTILINE)[1].split()
    spec = SandboxSpec(image="task", cpus=farm().tasksets[0].cpus)
    assert farm(*overrides).runtime.id == "bubblewrap"
    assert farm(*overrides).runtime.resolve(spec) == spec
    with pytest.raises(ConfigError, match="cannot enforce"):
        farm(overrides[0]).runtime.resolve(spec)


def on_slurm(home, driver, srun="", **env):
    """Runs slurm.sh, with these scripts in place of the farm and of Slurm."""
    for name, body in {"srun": srun, "ray": "", "python": "", "rollout-farm": driver}.items():
        (home / name).write_text(f"#!/bin/bash\n{body}\n")
        (home / name).chmod(0o755)
    env |= {"PATH": f"{home}:/usr/bin:/bin", "HOME": str(home), "SLURMD_NODENAME": "localhost"}
    env |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "6", "SLURM_CPUS_ON_NODE": "8"}
    command = [CLUSTERS / "slurm.sh", "generate", "my config.toml", "run.output=/a b"]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


def test_on_slurm_images_and_compile_caches_go_to_a_private_folder_on_the_nodes_own_disk(tmp_path):
    srun, disk = 'while [[ $1 == --* ]]; do shift; done; exec "$@"', tmp_path / "local disk"
    assert "LOCAL_DISK: set it" in on_slurm(tmp_path, "env", srun).stderr
    env = dict(re.findall(r"^(\w+)=(.*)$", on_slurm(tmp_path, "env", srun, LOCAL_DISK=str(disk)).stdout, re.MULTILINE))
    (own,) = disk.iterdir()
    caches = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE")
    assert {Path(env[name]).parent for name in ("ROLLOUT_FARM_CACHE", *caches)} == {own}
    assert own.stat().st_mode & 0o777 == 0o700
    assert "check LOCAL_DISK" in on_slurm(tmp_path, "env", srun, LOCAL_DISK=str(tmp_path / "srun")).stderr


@pytest.mark.parametrize(
    ("driver", "status"),
    [
        ("exit 0", 0),
        ("exit 2", 2),
        # Slurm warns the script alone of the time limit. The status shows that the script waited for the driver.
        ("trap 'sleep 0.2; exit 7' TERM; kill -TERM $PPID; for _ in {1..100}; do sleep 0.1; done", 7),
    ],
)
def test_the_slurm_script_passes_signals_to_the_driver_and_ends_as_it_does(tmp_path, driver, status):
    done = on_slurm(tmp_path, f'printf "%s\\n" "$@"; {driver}', LOCAL_DISK=str(tmp_path))
    assert done.returncode == status, done.stderr
    words = done.stdout.splitlines()
    assert (words[:2], words[-1]) == (["generate", "my config.toml"], "run.output=/a b")


def test_the_terminal_bench_example_loads_without_a_network_or_a_key(monkeypatch):
    monkeypatch.delenv("NVIDIA_API_KEY", raising=False)
    config = farm(path=TERMINAL_BENCH)
    assert config.tasksets[0].dataset == "terminal-bench@2.0"
    config.harnesses[0].check(config.runtime, has_tools=False)
    assert (config.harnesses[0].id, config.runtime.id) == ("codex", "docker")


@pytest.mark.parametrize("path", [GLM, TERMINAL_BENCH], ids=lambda path: path.stem)
def test_a_broken_config_is_refused(path):
    with pytest.raises(ConfigError, match="did you mean 'dataset'"):
        farm("tasksets.datset=x", path=path)


@pytest.mark.heavy
def test_a_job_from_the_checkout_uploads_no_runs(tmp_path):
    from ray._private.runtime_env.packaging import get_uri_for_directory

    def upload():
        return get_uri_for_directory(str(tmp_path), include_gitignore=True)

    (tmp_path / ".gitignore").write_text((ROOT / ".gitignore").read_text())
    (tmp_path / "runs").mkdir()
    before = upload()
    (tmp_path / "runs/summary.json").write_text("{}")
    assert upload() == before
    (tmp_path / "tasks.py").write_text("pass")
    assert upload() != before
