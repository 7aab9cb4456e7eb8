import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from rollout_farm.process import lifetime

OWNER = """
import os, socket, subprocess, sys, time
from rollout_farm.process import lifetime
mode, tree = sys.argv[1], ["/bin/sh", "-c", sys.argv[2]]
ours, theirs = socket.socketpair()
if mode == "watched":
    argv = lifetime.watched(tree, f"mark-{os.getpid()}")
else:
    argv = lifetime.supervised(tree, theirs.fileno(), 0.1 if mode == "server" else 0)
child = subprocess.Popen(argv, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True)
if sys.argv[3] == "forks" and os.fork() == 0:
    os.read(0, 1)  # As a process of a pool would, it holds the lifeline open.
    os._exit(0)
print("ready", flush=True)
time.sleep(999)
"""
TREE = "sleep 999 & echo $!; (setsid sleep 999 & echo $!); echo $$; exec sleep 999"


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def survivors(processes):
    deadline = time.monotonic() + 60
    while (left := [process for process in processes if running(process)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in left:
        process.kill()
    return left


@pytest.mark.parametrize("forks", ["alone", "forks"])
@pytest.mark.parametrize("mode", ["watched", "supervised", "server"])
def test_every_process_ends_when_the_owner_is_killed(mode, forks):
    if forks == "forks":
        try:
            os.close(os.pidfd_open(os.getpid()))
        except (AttributeError, OSError):
            pytest.skip("this system has no pidfd_open")
    command = [sys.executable, "-c", OWNER, mode, TREE, forks]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        try:
            lines = [owner.stdout.readline().strip() for _ in range(4)]
            tree = [psutil.Process(int(line)) for line in lines if line != b"ready"]
            assert len(tree) == 3 and all(map(running, tree))
        finally:
            owner.kill()
        assert not survivors(tree)


def test_a_server_may_clean_up_and_its_end_is_reported_and_ends_the_rest():
    server = ["/bin/sh", "-c", "setsid sleep 999 & echo $!; read line; echo cleaned; exit 3"]
    ours, theirs = socket.socketpair()
    argv = lifetime.supervised(server, theirs.fileno(), grace=600)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [theirs.fileno()]}
    with ours, theirs, subprocess.Popen(argv, **pipes, start_new_session=True) as process:
        helper = psutil.Process(int(process.stdout.readline()))
        ours.shutdown(socket.SHUT_WR)
        assert process.communicate(b"\n")[0] == b"cleaned\n"
        assert ours.recv(16) == b"3"
    assert not survivors([helper])


def test_a_program_that_cannot_start_is_named():
    argv = lifetime.watched(["/nowhere"])
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as process:
        assert (process.wait(), process.stderr.read()) == (1, b"cannot run /nowhere: No such file or directory\n")
