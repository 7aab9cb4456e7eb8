import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from rollout_farm.farm.ray.session import kept_up, with_ray

AT_THE_IMPORT_OF_RAY = """
import os, sys

class Spy:
    def find_spec(self, name, *_):
        if name == "ray":
            print(os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"), os.environ.get("RAY_AUTH_MODE"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Spy())
from rollout_farm.cli import main
main()
"""


@pytest.mark.heavy
def test_ray_is_held_to_loopback_before_a_run_imports_it(tmp_path):
    config = tmp_path / "farm.toml"
    config.write_text('tasksets = [{id = "arithmetic"}]\nharnesses = [{id = "noop"}]\nrun = {output = "out"}')
    env = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    command = [sys.executable, "-c", AT_THE_IMPORT_OF_RAY, "eval", config]
    assert subprocess.run(command, env=env, capture_output=True, text=True, timeout=300).stdout == "0 token\n"


def test_runs_share_a_ray_only_while_it_is_kept_up(monkeypatch):
    events = []

    @contextmanager
    def connected(metrics_port):
        events.append("up")
        yield
        events.append("down")

    monkeypatch.setitem(sys.modules, "rollout_farm.farm.ray.connect", SimpleNamespace(connected=connected))
    for runs in (0, 2):
        with kept_up():
            for _ in range(runs):
                with with_ray():
                    events.append("run")
    with with_ray():
        events.append("run")
    assert events == ["up", "run", "run", "down", "up", "run", "down"]
