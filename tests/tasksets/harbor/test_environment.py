"""A task finds its sandbox as it would under Harbor, in either runtime."""

from contextlib import nullcontext

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.runtimes.bubblewrap import Bubblewrap
from rollout_farm.runtimes.docker import Docker
from rollout_farm.runtimes.remote.modal import Modal
from tests.tasksets.harbor.folders import passes_if, rewards, tasks_in, write_task

BOOT = """
grep SigIgn /proc/self/status >/tmp/ignored
echo "$PWD $WORD $1" >/tmp/booted
(sleep 1; touch /tmp/healthy) &
exec "$@"
"""
COMPOSE = """
services:
  main:
    image: ${MAIN_IMAGE_NAME}
    environment: ["LIMITS=${CPUS} ${MEMORY}"]
    volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
    deploy: {resources: {limits: {cpus: "${CPUS}", memory: "${MEMORY}"}}}
"""


@pytest.mark.heavy
@pytest.mark.parametrize("runtime", ["docker", "bubblewrap"])
async def test_the_entrypoint_runs_before_the_agent_and_one_that_fails_gives_no_reward(
    play, tiny_image, tmp_path, runtime
):
    start = f"FROM {tiny_image}\nWORKDIR /app\nRUN printf '#!/bin/sh\\nexec sh \"$@\"' >/bin/bash; chmod +x /bin/bash\n"
    booting = 'COPY boot.sh /\nENTRYPOINT ["sh", "/boot.sh"]\nHEALTHCHECK --interval=5s CMD test -e /tmp/healthy'
    write_task(
        tmp_path / "tasks/boots",
        "environment = { workdir = '/srv', env = { WORD = 'plum' } }",
        solve="cp /tmp/booted /tmp/healthy .",
        test=passes_if("grep -qx '/app plum sh' booted && [ -e healthy ] && grep -q '0000000$' /tmp/ignored"),
        files={"environment/Dockerfile": start + booting, "environment/boot.sh": BOOT},
    )
    write_task(tmp_path / "tasks/fails", files={"environment/Dockerfile": start + "ENTRYPOINT echo no disk; exit 3"})
    outcomes = await play("oracle", runtime=runtime, path="tasks")
    assert (outcomes["boots"].reward, outcomes["fails"].reward) == (1, None), rewards(outcomes)
    assert "ended with status 3: no disk" in outcomes["fails"].error


@pytest.mark.parametrize("toml", ["", "environment.docker_image = 'prebuilt'"])
def test_a_runtime_that_runs_no_entrypoint_refuses_the_task(tmp_path, toml):
    write_task(tmp_path, toml, files={"environment/Dockerfile": 'FROM a\nENTRYPOINT ["/boot"]'})
    [task] = tasks_in(tmp_path, path=".")
    with pytest.raises(ConfigError, match="modal runtime runs no ENTRYPOINT"):
        Modal().resolve(task.sandbox)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"solve": "cd /dev && sudo mknod -m 666 fuse c 10 229"}, "mknod, which .*solve.sh"),
        ({"test": "/sbin/setcap cap_net_raw+p /bin/ping"}, "setcap, which .*test.sh"),
        ({"files": {"environment/Dockerfile": "FROM a\nRUN setcap cap_net_raw+p /a"}}, "setcap, which .*Dockerfile"),
        ({"solve": "mknod pipe p\n# or; setcap a b\necho no setcap here"}, None),
    ],
)
def test_bubblewrap_refuses_a_task_that_uses_a_capability_that_it_lacks(tmp_path, keys, named):
    [task] = tasks_in(write_task(tmp_path, **keys), path=".")
    Docker().resolve(task.sandbox)
    with pytest.raises(ConfigError, match=f"allows no {named}") if named else nullcontext():
        Bubblewrap().resolve(task.sandbox)


@pytest.mark.heavy
async def test_a_compose_file_gets_harbors_variables(play, tmp_path):
    for name, toml, limits in (("sized", "environment = { cpus = 1, memory_mb = 512 }", "1 512M"), ("bare", "", " ")):
        test = passes_if(f'[ "$LIMITS" = "{limits}" ] && [ -z "$CPUS" ]')
        write_task(tmp_path / "tasks" / name, toml, test, files={"environment/docker-compose.yaml": COMPOSE})
    assert rewards(await play("oracle")) == {"sized": 1, "bare": 1}
