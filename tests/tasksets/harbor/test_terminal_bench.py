"""A task of our own in the shape of Terminal-Bench 2's, whose tests install their tools while grading.

apt, curl, uv and the sandbox's proxy are real. The hosts that they ask for are one stand-in on loopback.
"""

import hashlib
import subprocess
import zipfile
from ipaddress import ip_address

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from aiohttp.test_utils import unused_port
from uv import find_uv_bin

from tests.tasksets.harbor.folders import OBEY, write_task

TASK = """
version = "1.0"
metadata = { difficulty = "medium", tags = ["files"], expert_time_estimate_min = 45.0 }
verifier.timeout_sec = 900.0
agent.timeout_sec = 900.0
[environment]
build_timeout_sec = 600.0
docker_image = "someone/a-task:20251031"
cpus = 1
memory = "2G"
storage = "1G"
"""
TEST = """
rm -rf /etc/apt/sources.list.d/*
echo 'deb [trusted=yes] MIRROR ./' >/etc/apt/sources.list
apt-get -qq update
apt-get install -qqy one two
curl -LsSf MIRROR/install.sh | sh
source $HOME/.local/bin/env
UV_HTTP_RETRIES=0 uv tool run --no-python-downloads --default-index INDEX checker==1
if [ $? -eq 0 ]; then echo 1 >/logs/verifier/reward.txt; else echo 0 >/logs/verifier/reward.txt; fi
"""
INSTALLER = """
mkdir -p ~/.local/bin && cd ~/.local/bin && curl -fsSO MIRROR/uv && chmod +x uv && echo 'PATH=~/.local/bin:$PATH' >env
"""
WHEEL = {
    "checker.py": "import os\nmain = lambda: not all(map(os.path.exists, ['/one', '/two', '/solved']))",
    "checker-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: checker\nVersion: 1\n",
    "checker-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "checker-1.dist-info/entry_points.txt": "[console_scripts]\nchecker = checker:main\n",
    "checker-1.dist-info/RECORD": "",
}


def fill_mirror(folder, url):
    listing = ""
    for name in ("one", "two"):
        control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n"
        (folder / name / "DEBIAN").mkdir(0o755, parents=True)
        (folder / name / "DEBIAN/control").write_text(control)
        (folder / name / name).touch()
        subprocess.run(["dpkg-deb", "--build", folder / name], check=True, capture_output=True)
        data = (folder / f"{name}.deb").read_bytes()
        listing += f"{control}Filename: {name}.deb\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n\n"
    (folder / "Packages").write_text(listing)
    (folder / "install.sh").write_text(INSTALLER.replace("MIRROR", url))
    (folder / "uv").symlink_to(find_uv_bin())
    (folder / "checker").mkdir()
    with zipfile.ZipFile(folder / "checker/checker-1-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)


@pytest.mark.heavy
async def test_tests_that_install_their_tools_are_graded_and_a_dead_index_is_no_zero(
    play, base_image, tmp_path, monkeypatch
):
    async def resolve(host):
        return [ip_address("127.0.0.2")]

    monkeypatch.setattr("rollout_farm.runtimes.gateway.resolve", resolve)
    (mirror := tmp_path / "mirror").mkdir()
    app = web.Application()
    app.router.add_static("/", mirror, show_index=True, follow_symlinks=True)
    async with Server(app, host="127.0.0.2") as server:
        url = f"http://mirror.test:{server.port}"
        fill_mirror(mirror, url)
        test = TEST.replace("MIRROR", url)
        dead = f"http://mirror.test:{(port := unused_port())}"
        for name, index, agent in (("right", url, "touch /solved"), ("wrong", url, ":"), ("cut-off", dead, ":")):
            write_task(tmp_path / "tasks" / name, TASK, test.replace("INDEX", index), "touch /solved", agent=agent)
        reachable = [f"127.0.0.2:{server.port}", f"127.0.0.2:{port}"]
        keys = {"images": {"someone/a-task:20251031": base_image}, "reachable": reachable}
        outcomes = await play(OBEY, path="tasks", runtime_keys=keys)
    logs = "\n".join(outcome.logs.get("verifier", "") for outcome in outcomes.values())
    assert {name: each.reward for name, each in outcomes.items()} == {"right": 1, "wrong": 0, "cut-off": None}, logs
    assert "a download that it needs failed" in outcomes["cut-off"].error
