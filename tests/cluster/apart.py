"""A cluster of three nodes that share no folder, set up for the flagship config. The model alone is scripted.

The head has only the model's tokenizer. "a" and "b" each have eight declared GPUs and the model, and "b" has a Docker
engine too. The output is on an S3 server, and the tasks' image is in a registry that asks for a password.

Each machine has a mount namespace. There its own disk is at the cluster's home, and all the disks are covered up.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.local_cluster import LocalCluster, until
from tests.fixtures.sandboxes import dockerd_command, engine
from tests.needs import TOOLS
from tests.tasksets.test_swe import scale_swe

FLAGSHIP = Path(__file__).parents[2] / "clusters/glm-4.5-air-scaleswe.toml"
MODEL = Path(".cache/huggingface/hub/models--zai-org--GLM-4.5-Air")
SNAPSHOT = MODEL / "snapshots" / ("a" * 40)
WEIGHTS = 10_000_000
"""As float32, they fill more than one part of a copy in the bucket."""
_COVER = 'mount -t tmpfs none "$0" && exec "$@"'
_OWN_DISK = 'mount --bind "$0" "$HOME" && cd "$HOME" && exec "$@"'
_NOT_NEEDED = ("./var/*", "./usr/lib/git-core", "perl*", "gconv", "libicu*", "libapt*", "libperl*")


def save_weights(folder, value):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"weight": np.full(WEIGHTS, value, np.float32)}, folder / "model.safetensors")


class Apart:
    def __init__(self, disks, s3, registry, model_folder, stack):
        self.disks, self._s3, self._registry, self._model_folder = disks, s3, registry, model_folder
        self._cover = ["unshare", "--mount", "sh", "-c", _COVER, str(disks)]
        self.ray = stack.enter_context(LocalCluster(jobs=True, env=s3.env, wrapper=self._cover))
        self._give_model(self.ray.home)
        self._base, self.image = _push_repository(registry, disks / "repository")

        state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dockerd-")))
        dockerd = [*self.on("b"), *dockerd_command(state, self.ray.home / "docker")]
        self.docker = stack.enter_context(engine(dockerd, state, HOME=str(self.ray.home)))
        registry.reach_from(self.docker)
        self.add_node("a", {})
        self.add_node("b", {"sandboxes": "yes"}, DOCKER_HOST=self.docker, DOCKER_HUB_TOKEN=registry.password)

    def on(self, machine):
        """The start of a command that runs on a machine, whose disk is `disks / machine`."""
        (self.disks / machine / "tmp").mkdir(parents=True, exist_ok=True)
        return ["unshare", "--mount", "sh", "-c", _OWN_DISK, str(self.disks / machine), *self._cover[2:]]

    def add_node(self, name, labels, wrapper=(), **env):
        self._give_model(self.disks / name)
        save_weights(self.disks / name / SNAPSHOT, 0)
        variables = ["env", *(f"{key}={value}" for key, value in env.items())]
        self.ray.add_node(name, 2, 8, {"role": "inference", **labels}, [*self.on(name), *wrapper, *variables])

    def remove_node(self, name):
        self.ray.kill_node(name)
        route, node = "/api/v0/nodes", self.ray.node_ids[name]

        def states():
            return [
                each["state"] for each in self.ray.get(route)["data"]["result"]["result"] if each["node_id"] == node
            ]

        until(lambda: states() == ["DEAD"], "Ray to notice")

    def job(self, tasks, **changes):
        """A user's folder with the flagship config, and the overrides that fit it to this cluster."""
        folder = self.disks / "user" / (name := uuid.uuid4().hex[:8])
        (folder / "rows").mkdir(parents=True)
        shutil.copy(FLAGSHIP, folder)
        shutil.copy(Path(__file__).with_name("swe_engine.py"), folder)
        rows = [scale_swe(f"task-{n}", self._base, image_url=self.image) | changes for n in range(tasks)]
        (folder / "rows/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        login = f'{{username = "{self._registry.user}", password_env = "DOCKER_HUB_TOKEN"}}'
        overrides = {
            "model.executable": json.dumps([sys.executable, "swe_engine.py"]),
            "model.replicas": 2,
            "tasksets.dataset": "rows",
            "tasksets.memory_mb": 512,
            "runtime.registries": f'{{"{self._registry.address}" = {login}}}',
            "run.output": f"{self._s3.uri}/{name}/run",
            "run.group_size": 2,
            "shards.groups_per_step": 1,
            "shards.ranks": 2,
        }
        return Job(self, folder, overrides)

    def _give_model(self, disk):
        shutil.copytree(self._model_folder, disk / SNAPSHOT, dirs_exist_ok=True)
        (disk / MODEL / "refs").mkdir(exist_ok=True)
        (disk / MODEL / "refs/main").write_text(SNAPSHOT.name)


class Job:
    def __init__(self, apart, folder, overrides):
        self._apart, self.folder, self._overrides = apart, folder, overrides
        self.output = overrides["run.output"]

    @contextmanager
    def submitted(self, command, *overrides):
        """Gives the process of `ray job submit`, whose `log` is a file."""
        cluster, name = self._apart.ray, f"{command}-{uuid.uuid4().hex[:8]}"
        env, ray = cluster.env | {"RAY_API_SERVER_ADDRESS": cluster.dashboard}, Path(sys.executable).with_name("ray")
        settings = [*(f"{key}={value}" for key, value in self._overrides.items()), *overrides]
        words = [ray, "job", "submit", f"--submission-id={name}", "--working-dir", ".", "--"]
        log = self.folder.with_name(f"{name}.log")
        with log.open("wb") as file:
            words += ["rollout-farm", command, FLAGSHIP.name, *settings]
            process = subprocess.Popen(words, cwd=self.folder, env=env, stdout=file, stderr=file)
        process.log = log
        try:
            yield process
        finally:
            if process.poll() is None:
                subprocess.run([ray, "job", "stop", name], env=env, capture_output=True, timeout=400)
                process.kill()
            process.wait()

    def run(self, command, *overrides):
        """The exit status and the log."""
        with self.submitted(command, *overrides) as process:
            return process.wait(500), process.log.read_text().partition("Status message: ")[0]  # It repeats the end.


@contextmanager
def apart_cluster(disks, s3, registry, model_folder):
    with ExitStack() as stack:
        yield Apart(disks, s3, registry, model_folder, stack)


def _push_repository(registry, folder):
    """Debian's Python, pytest and git, and a repository with a bug. Gives its commit, and the image's name."""
    (folder / "tests").mkdir(parents=True)
    (folder / "calc.py").write_text("def double(x):\n    return x + 2\n")
    test = '@pytest.mark.parametrize("label", ["a b"])\ndef test_two(label): assert calc.double(2) == 4\n'
    (folder / "tests/test_calc.py").write_text(f"import pytest, calc\n{test}")
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.org commit -qm base"
    base = subprocess.check_output(f"{commit} && git rev-parse HEAD", shell=True, cwd=folder, text=True).strip()
    layer = subprocess.check_output(
        ["tar", "-c", *(f"--exclude={each}" for each in _NOT_NEEDED), "."], cwd=TOOLS / "base"
    )
    files = {f"testbed/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return base, registry.push("scaleswe:calc", files, layer)
