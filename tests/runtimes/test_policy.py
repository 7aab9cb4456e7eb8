import json
from pathlib import Path

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.runtimes.docker import Docker
from rollout_farm.runtimes.spec import Network, SandboxSpec
from tests.runtimes.sandboxing import worker


def policy(text):
    return Network(mode=text) if text in ("open", "none") else Network(mode="allowlist", hosts=text.split())


@pytest.mark.parametrize(
    ("task", "config", "expected"),
    [
        ("open", "none", "none"),
        ("none", "open", "none"),
        ("none", "a.test", "none"),
        ("open", "a.test", "a.test"),
        ("a.test b.test", "open", "a.test b.test"),
        ("a.test b.test", "B.test c.test", "b.test"),
        ("*.a.test", "x.a.test a.test xa.test", "x.a.test"),
        ("*.x.a.test", "*.a.test", "*.x.a.test"),
        ("192.0.2.0/24 a.test", "192.0.2.128/25 2001:db8::/32", "192.0.2.128/25"),
        ("a.test", "0.0.0.0/0", "none"),
    ],
)
def test_the_config_can_only_tighten(task, config, expected):
    runtime = Docker(network={"agent": policy(config)})
    agent = runtime.network(SandboxSpec(network={"agent": policy(task)}), "agent")
    assert (agent.mode, agent.hosts) == (policy(expected).mode, policy(expected).hosts)
    assert runtime.tighten("setup", policy(task)) == policy(task)


def test_by_default_only_the_agent_is_cut_off():
    modes = [Docker().network(SandboxSpec(), phase).mode for phase in ("setup", "agent", "grading")]
    assert modes == ["open", "none", "open"]


def test_the_config_survives_being_saved():
    runtime = Docker.parse({"network": {"setup": {"mode": "none"}}, "pids": None}, Path())
    assert Docker.parse(json.loads(runtime.model_dump_json()), Path()) == runtime


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"deny": ["head-node"]}, "runtime.deny: 'head-node'"),
        ({"reachable": ["192.0.2.1"]}, "should be an address and a port"),
        ({"network": {"agent": {"mode": "allowlist", "hosts": ["https://a.test"]}}}, "leave out scheme and port"),
        ({"network": {"agnet": {"mode": "none"}}}, "agnet"),
    ],
)
def test_a_bad_rule_is_named(section, message):
    with pytest.raises(ConfigError, match=message):
        Docker.parse(section, Path(), "runtime")


# A made-up world of two network namespaces with no way out. The node is 11.0.0.1, and one server in the other
# namespace answers at every other address. 11.0.0.4 stands in for a cloud's metadata service.
WORLD = """
import subprocess
from ipaddress import ip_network
from rollout_farm.runtimes import policy
from rollout_farm.runtimes.spec import Network

policy._METADATA = (ip_network("11.0.0.4"),)
serve = "import socketserver as s, http.server as h; x = s.TCPServer(('', 80), h.BaseHTTPRequestHandler); print(); "
world = subprocess.Popen(["unshare", "--net", sys.executable, "-uc", serve + "x.serve_forever()"], stdout=-1, stderr=-3)
try:
    world.stdout.readline()
    there = f"nsenter --net=/proc/{world.pid}/ns/net ip"
    subprocess.run(f'''set -e
        ip link set lo up; ip link add near type veth peer name far netns {world.pid}
        ip address add 11.0.0.1/24 dev near; ip link set near up; ip route add default dev near
        for a in 11.0.0.2 11.0.0.3 11.0.0.4 10.0.0.2 169.254.1.2; do {there} address add $a/24 dev far; done
        {there} link set far up''', shell=True, check=True)
    async with opened(runtime) as sandbox:
        for task, config, address in json.loads(CASES):
            task, config = (Network(mode="allowlist" if hosts else "open", hosts=hosts) for hosts in (task, config))
            await sandbox.set_network(runtime.model_copy(update={"ceilings": {"agent": config}}).tighten("agent", task))
            print((await sandbox.exec(["curl", "-so/dev/null", "-w%{http_code}", f"http://{address}/"])).stdout)
finally:
    world.kill()
"""


@pytest.mark.heavy
def test_no_policy_reaches_the_node_the_cluster_or_metadata_and_no_task_a_private_range(bubblewrap_runtime):
    reached, refused = "501", "403"
    cases = [
        ([], "11.0.0.2", reached),
        ([], "11.0.0.1", refused),
        ([], "[::ffff:11.0.0.1]", refused),
        ([], "11.0.0.3", refused),
        ([], "11.0.0.4", refused),
        ([], "[::ffff:11.0.0.4]", refused),
        ([], "10.0.0.2", refused),
        ([], "169.254.1.2", refused),
        (["10.0.0.0/24"], "10.0.0.2", refused),
        (["10.0.0.0/24"], "11.0.0.2", refused),
        (["0.0.0.0/0"], "11.0.0.2", reached),
        (["0.0.0.0/0"], "10.0.0.2", refused),
        *(([address], address, refused) for address in ("11.0.0.1", "11.0.0.3", "11.0.0.4", "169.254.1.2")),
    ]
    # The task's allowlist and the config's. Only the config's opens a private range.
    cases = [(hosts, [], address, status) for hosts, address, status in cases] + [
        ([], ["10.0.0.0/24"], "10.0.0.2", reached),
        (["10.0.0.2"], ["10.0.0.0/24"], "10.0.0.2", reached),
        (["10.0.0.3"], ["10.0.0.0/24"], "10.0.0.2", refused),
        (["10.0.0.2"], ["0.0.0.0/0"], "10.0.0.2", refused),
        *(([], [address], address, refused) for address in ("11.0.0.1", "11.0.0.3", "11.0.0.4")),
    ]
    runtime = bubblewrap_runtime.model_copy(update={"deny": ("11.0.0.3",)})
    body = f"CASES = {json.dumps([case[:3] for case in cases])!r}\n{WORLD}"
    with worker(runtime, body, ["unshare", "--net"]) as process:
        statuses = process.stdout.read().split()
    assert [(*case[:3], status) for case, status in zip(cases, statuses, strict=True)] == cases
