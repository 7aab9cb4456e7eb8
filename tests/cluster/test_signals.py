import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, time
from rollout_farm.farm.ray.connect import connected

signal.signal(signal.SIGTERM, lambda *_: print("heard"))
with connected():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(4)  # Ray's own handler would abort after 3.
    print("wound down")
os.kill(os.getpid(), signal.SIGTERM)  # As it shuts down, Ray gives the signal its default action.
"""


@pytest.mark.heavy
def test_sigterm_leaves_a_command_all_the_time_that_it_needs_to_wind_down():
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "heard\nwound down\nheard\n"), done.stderr
