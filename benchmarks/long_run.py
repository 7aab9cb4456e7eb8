"""The requests that it takes to open, feed from and resume a run of 100,000 commits on an S3 server.

The run is written on disk by the product's own writers, and uploaded. A relay in front of the server counts requests.
"""

import asyncio
import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
import tomllib
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from obstore.store import S3Store

from benchmarks.frame import Figure
from benchmarks.known_run import KnownRun
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.farm.plan import groups_of
from rollout_farm.store.checkpointer import Checkpointer
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_record
from rollout_farm.store.lease import Lease, newest_lease
from rollout_farm.store.manifest import write_manifest
from rollout_farm.store.scores import write_outcomes
from rollout_farm.store.steps import plan_step
from rollout_farm.testing.model_folder import write_model_folder
from rollout_farm.trace.outcome import Identity, Outcome, Receipt
from tests.fixtures.s3 import s3_server

MOST_READS = 200
_SCORES_EVERY = 10
"""Score files are slow to make, so only the last hundredth of the commits all have one."""
_STEP_GROUPS = 16
_UNSEEN_COMMITS = 8
"""A kill leaves commits that the checkpointer has not looked at."""
_VIEWER = """
from rollout_farm.view.index import Index
from rollout_farm.view.overview import overview
index = Index(rf.open_run(uri)); index.driver.watch(); index.advance()
"""
_READERS = {
    "open_run, and every reward": "assert len(rf.open_run(uri).traces(['reward'])) == rollouts",
    "Feed, up to the last step": "assert rf.Feed(uri).step(steps - 1).number == steps - 1",
    "The viewer's first page": f"{_VIEWER}assert overview(index)['attempts']",
    "The viewer, with the whole run": (
        f"{_VIEWER}while index.advance(): pass\nassert overview(index)['attempts'] == rollouts"
    ),
}


class Size(NamedTuple):
    commits: int
    objects: int
    rollouts: int
    steps: int


def figures(bench):
    (home := bench.scratch / "s3").mkdir()
    with s3_server(home) as server:
        yield from measure(server, *store_run(server, bench.scratch, 600 if bench.quick else 100_000))


def store_run(server, scratch, commits, killed=True):
    """Gives the user's folder, and the stored run's size."""
    write_model_folder(model := scratch / "model")
    uri, tasks = f"{server.uri}/{uuid.uuid4().hex}", commits // _SCORES_EVERY + commits // 100 + 8
    sections = {"run": {"output": uri}, "shards": {"groups_per_step": _STEP_GROUPS}, "model": {"gpus": 0}}
    run = KnownRun(scratch / "user", model, None, tasks, **sections)
    rollouts, steps = asyncio.run(_write_run(folder := RunFolder(scratch / "run"), run.folder, commits))
    if killed:
        folder.put(*folder.list("lease"), encode_record(newest_lease(folder) | {"released": False}))
    return run, Size(folder.commits, _upload(folder, uri, server.env), rollouts, steps)


def measure(server, run, size):
    with _counting(server.env["AWS_ENDPOINT_URL"]) as (endpoint, requests):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RAY_ADDRESS"))}
        run.env = env | server.env | {"AWS_ENDPOINT_URL": endpoint}

        def figure(name):
            note = f"Requests: {dict(requests)}. The run has {size.commits:,} commits in {size.objects:,} objects."
            reads = requests["GET"]
            requests.clear()
            return Figure(name, "reads", reads, MOST_READS, "the limit", within=True, reach=1, note=note)

        start = f"import rollout_farm as rf; uri, rollouts, steps = {run.output!r}, {size.rollouts}, {size.steps}"
        for name, code in _READERS.items():
            subprocess.run([sys.executable, "-c", f"{start}\n{code}"], env=run.env, check=True)
            yield figure(name)

        run.spawn("rollout-farm", "status", run.output)
        run.wait()
        yield figure("status")

        run.hold()
        run.start()
        try:
            run.until(lambda: run.notes("attempts"), "the first attempt", seconds=900)
            resumed = figure("generate, up to its first attempt")
        finally:
            run.kill()
        if "resuming" not in run.log:
            raise RuntimeError(f"the run was not resumed:\n{run.log}")
        yield resumed


async def _write_run(folder, job, commits):
    """Gives its numbers of rollouts and steps. Most commits name only a trace file; traces and shards are left out."""
    source = Source(tomllib.loads((job / "config.toml").read_text()), job)
    config = Config.load(source)
    groups = groups_of(config.tasksets[0], config.harnesses, config.run.group_size, config.run.seed)
    journal, checkpointer, waiting, rollouts, steps = Journal(folder), Checkpointer(folder), [], 0, 0
    async with Lease(folder):
        write_manifest(folder, {"run_id": "long", "command": "generate", "config": config.resolved(job)})
        while folder.commits < commits:
            traces = f"traces/{folder.commits}.arrow"
            if len(waiting) == _STEP_GROUPS:
                journal.append(planned=(plan_step(steps, [[(each, 0.0) for each in group] for group in waiting], 2),))
                journal.append(steps=(steps,))
                waiting, steps = [], steps + 1
            elif folder.commits % _SCORES_EVERY and folder.commits < 0.99 * commits:
                journal.append(traces=(traces,))
            else:
                waiting.append(outcomes := _outcomes(next(groups), traces))
                write_outcomes(folder, file := f"scores/{folder.commits}.arrow", outcomes)
                journal.append(scores=(file,), traces=(traces,))
                rollouts += len(outcomes)
            if folder.commits < commits - _UNSEEN_COMMITS:
                checkpointer.advance()
    return rollouts, steps


def _outcomes(group, traces):
    task = (group.id, group.task.id, group.task_digest, group.taskset, group.harness)
    receipt = Receipt(traces, 1, 20, 10, 0, (30,), (10,), 0, 0, None)
    return [
        Outcome(Identity(uuid.uuid4().hex, f"{group.id}-{member}", 1, *task), "scored", member, receipt=receipt)
        for member in range(group.size)
    ]


def _upload(folder, uri, env):
    keys = {"access_key_id": env["AWS_ACCESS_KEY_ID"], "secret_access_key": env["AWS_SECRET_ACCESS_KEY"]}
    place = {"endpoint": env["AWS_ENDPOINT_URL"], "region": env["AWS_REGION"]}
    bucket, files = S3Store.from_url(uri, **keys, **place, client_options={"allow_http": True}), folder.list()
    with ThreadPoolExecutor(32) as pool:
        return len(list(pool.map(lambda file: bucket.put(file, folder.get(file)), files)))


@contextmanager
def _counting(endpoint):
    """Yields the relay's URL, and its count of requests by method. A listing is a GET for each page."""
    requests, counting = Counter(), threading.Lock()

    def relay(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                if request := re.match(rb"([A-Z]+) \S+ HTTP/1", data):
                    with counting:
                        requests[request[1].decode()] += 1
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Connection(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as upstream:
                threading.Thread(target=relay, args=(self.request, upstream), daemon=True).start()
                relay(upstream, self.request)

    class Relay(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Relay(("127.0.0.1", 0), Connection) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", requests
        finally:
            server.shutdown()
