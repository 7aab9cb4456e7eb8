import os
from pathlib import Path

import pytest
import uvloop

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.runtimes.base import Evidence
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.runtimes.subprocess import Subprocess
from tests.needs import need
from tests.runtimes.sandboxing import opened, timed_out, worker


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("image", "debian"),
        ("build", "folder"),
        ("compose", "compose.yaml"),
        ("network", {"agent": {"mode": "none"}}),
        ("user", "nobody"),
        ("workdir", "/app"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(key, value):
    with pytest.raises(ConfigError, match=f"'{key}'"):
        Subprocess().resolve(SandboxSpec(**{key: value}))


async def test_home_and_temporary_files_are_private_and_removed():
    async with opened(Subprocess(), workdir="project") as sandbox:
        result = await sandbox.exec("touch ~/a; mkdir -m 500 locked; echo $HOME $(mktemp) $PWD")
        folder = Path(sandbox.workdir).parents[1]
        assert [Path(path).is_relative_to(folder) for path in result.stdout.split()] == [True] * 3
        assert folder.stat().st_mode & 0o077 == 0
        with pytest.raises(Failure, match="as 'stranger'"):
            await sandbox.exec("true", user="stranger")
    assert not folder.exists()


def test_it_works_under_uvloop():
    async def main():
        async with opened(Subprocess()) as sandbox:
            return await timed_out(sandbox, "cat; sleep 99", lambda it: len(it.stdout) >= 200_000, stdin=bytes(200_000))

    assert uvloop.run(main()).stdout == "\0" * 200_000


@pytest.mark.parametrize("command", ["kill -9 $PPID", "kill -9 0", 'rm -rf "$PWD"'])
async def test_what_a_command_does_to_its_own_processes_and_folder_is_no_evidence(command):
    async with opened(Subprocess()) as sandbox:
        await sandbox.exec(command)
        await sandbox.exec("ls")
        assert await sandbox.evidence() == Evidence()


def test_of_two_sandboxes_on_a_full_disk_the_one_that_filled_it_is_over_its_limit(tmp_path):
    need(os.geteuid() == 0, "root")
    small_disk = f'mount -t tmpfs -o size=8m none {tmp_path} && TMPDIR={tmp_path} exec "$@"'
    body = """
import rollout_farm.runtimes.subprocess as module
module.LEAST_DISK_MB = 1
async with opened(runtime) as greedy, opened(runtime) as victim:
    await greedy.exec("cat /dev/zero >big")
    await victim.exec("echo right >answer")
    for evidence in (await greedy.evidence(), await victim.evidence()):
        print(bool(evidence.over_limit), bool(evidence.outside))
"""
    with worker(Subprocess(), body, ["unshare", "--mount", "sh", "-c", small_disk, "sh"]) as process:
        assert process.stdout.read().splitlines() == ["True False", "False True"]
