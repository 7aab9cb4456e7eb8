"""Makes the checks in order. A problem skips only those that it would spoil, and the user's own run is only read."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.doctor.cluster import Cluster
from rollout_farm.doctor.findings import CHECKS, Finding, Findings
from rollout_farm.doctor.oracle import check_oracle
from rollout_farm.doctor.sampling import Sampling, sampling_source
from rollout_farm.errors import FarmError, StorageError, counted
from rollout_farm.farm.plan import Mode
from rollout_farm.farm.preflight import Survey, mode_of, survey
from rollout_farm.farm.ray.session import with_ray
from rollout_farm.farm.report.logs import secrets_of
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.report.wandb import load_wandb
from rollout_farm.farm.run_context import RunContext, check_output
from rollout_farm.farm.sizes import refuse_too_large
from rollout_farm.rollout.context import sandbox_spec
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.status import read_status
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.source import iter_tasks
from rollout_farm.tasksets.task import Task

_TASKS_TRIED = 3
_REHEARSED = CHECKS[CHECKS.index("oracle") :]
_OF_THE_MODEL = _REHEARSED[1:]
_CHECK_AGAIN = "change the config or the data as that says; `rollout-farm check CONFIG` repeats this check in seconds"
_STORAGE_FIX = (
    "give each node credentials or permissions to read, write and delete beside run.output, "
    "which must be a shared folder or a bucket"
)


class Examination:
    def __init__(self, source: Source, reporter: Reporter) -> None:
        self._source, self._reporter, self._working_folder = source, reporter, Path.cwd()
        self._findings, self._secrets = Findings(), set[str]()
        self.kept: str | None = None
        """Where the rehearsal's runs and logs are, if they have been kept to explain a problem."""

    @property
    def findings(self) -> list[Finding]:
        return self._findings.without(self._secrets)

    async def run(self) -> None:
        why = "the command was stopped"
        try:
            why = await self._run()
        finally:
            self._findings.skip_rest(why)

    async def _run(self) -> str:
        """Gives the reason for any check that has no finding."""
        findings = self._findings
        with findings.trying("config", _CHECK_AGAIN):
            self._config = Config.load(self._source)
            self._output = RunFolder(self._config.run.output)
            self._secrets = secrets_of(self._config, self._source.values)
        if findings.problems():
            return "the config does not load"
        self._mode: Mode = mode_of(self._config, self._source)
        found = await self._survey()
        with ExitStack() as stack:
            with findings.trying("cluster", "start the cluster, or check RAY_ADDRESS and Ray's token"):
                stack.enter_context(with_ray())
            if findings.problems("cluster"):
                return "there is no Ray to run it on"
            with findings.trying("tasks", _CHECK_AGAIN):
                refuse_too_large(self._config, found)
            self._choose_tasks(found)
            await self._check_cluster(stack.enter_context(self._scratch()))
        return "the config asks for nothing that it checks"

    async def _survey(self) -> Survey:
        findings, config, found = self._findings, self._config, Survey()
        self._reporter.say("checking the config, the tasks and the model's template")

        def part(check: str) -> AbstractContextManager[None]:
            return findings.trying(check, _CHECK_AGAIN)

        with part("config"):
            found = await survey(config, self._source.folder, self._mode, installs=False, part=part)
        if config.metrics.wandb_project:
            with findings.trying("config", "install that where the driver runs"):
                load_wandb()
        for warning in found.warnings:
            findings.warn("config", warning)
        if not findings.problems("config"):
            findings.ok("config", f"it can be run with `{self._mode}`")
        if not findings.problems("model"):
            for model in config.engines.values():
                findings.ok("model", f"{model.name} {'has a usable template' if model.yields_tokens else 'answers'}")
        return found

    def _choose_tasks(self, found: Survey) -> None:
        """The first few that can run, of each taskset, and their sandboxes."""
        self._tasks: dict[str, list[Task]] = {}
        self._sandboxes: dict[str, list[SandboxSpec]] = {}
        for label, count in found.tasks.items():
            config, taskset, refused = self._config.of(label), self._config.taskset(label), found.refused[label]
            if count == 0:
                continue
            aside = f", and {len(refused):,} refused, which `rollout-farm check` lists" if refused else ""
            self._findings.ok(
                "tasks", f"{label} has {'endless tasks' if count is None else counted(count, 'task')}{aside}"
            )
            ids = {each.id for each in refused}
            usable = (task for task in iter_tasks(taskset, config.run.seed) if task.id not in ids)
            self._tasks[label] = list(islice(usable, _TASKS_TRIED))
            if label in found.sandboxed and not config.runtime.is_remote:
                pairs = ((task, harness) for task in self._tasks[label] for harness in config.harnesses)
                specs = (
                    sandbox_spec(task, Hooks(taskset), each, config.runtime, config.program) for task, each in pairs
                )
                if own := list({repr(spec): spec for spec in specs if spec}.values()):
                    self._sandboxes[label] = own

    @contextmanager
    def _scratch(self) -> Iterator[RunFolder]:
        """A place beside the run, and so on the same storage. Where nothing is beside it, inside will have to do."""
        output, name = self._output, f"doctor-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        is_root = output.uri.count("/") == 2
        if folder := output.local:
            is_root = folder.is_mount() or (os.access(folder, os.W_OK) and not os.access(folder.parent, os.W_OK))
        scratch = RunFolder(f"{output.uri}{'/' if is_root else '-'}{name}")
        self._has_storage = False
        try:
            yield scratch
        finally:
            keeps = bool(self._findings.problems(*_REHEARSED))
            with suppress(StorageError):
                if self._has_storage:
                    _remove(scratch, only="/weight-copies/" if keeps else "")
                    self.kept = scratch.uri if keeps else None

    async def _check_cluster(self, scratch: RunFolder) -> None:
        config, findings = self._config, self._findings
        run_context, is_live = RunContext("doctor", self._source, scratch, ""), False
        with findings.trying("storage", _STORAGE_FIX):
            check_output(self._output)
            is_live = bool(read_manifest(self._output)) and read_status(self._output)["state"] == "running"
            run_context = RunContext.issue(f"doctor-{uuid.uuid4().hex[:8]}", self._source, scratch)
            self._has_storage = True
            check_creates_once(scratch, findings)

        self._reporter.say("checking each node")
        takes_weights = self._mode == "serve" and not scratch.local
        cluster = Cluster(config, run_context, self._sandboxes, takes_weights, self._has_storage, findings)
        await cluster.check_size()
        await cluster.check_nodes(is_live)
        os.chdir(self._working_folder)  # A node that shares our disk has replaced a job's folder with its own copy.
        if is_live:
            findings.skip_rest(f"{self._output.uri} is live, and this would compete with it", ("images", *_REHEARSED))
        elif findings.problems("storage", "cluster") or not self._has_storage:
            findings.skip_rest("no run can start before the problems with storage and nodes are mended", _REHEARSED)
        elif cluster.cpus_are_taken:
            findings.skip_rest("other work holds the cluster's CPUs", _REHEARSED)
        else:
            await self._rehearse(scratch, run_context, cluster)
            await cluster.check_nodes()  # The autoscaler may have added some for the rehearsal.
        await cluster.note_absent()
        if self._sandboxes:
            findings.skip_rest("no node for sandboxes is up", ["images"])
        elif findings.problems("tasks"):
            findings.skip_rest("no task that has a sandbox is known to be usable", ["images"])

    async def _rehearse(self, scratch: RunFolder, run_context: RunContext, cluster: Cluster) -> None:
        config, findings, usable = self._config, self._findings, dict[str, Task]()
        tasks = self._tasks
        if findings.problems("images"):
            tasks = {label: own for label, own in tasks.items() if label not in self._sandboxes}
            findings.skip("oracle", "tasks with a sandbox would fail on the problem with images")
        no_model = ""
        if findings.problems("model", "gpus"):
            no_model = "the replicas would fail on the problems with the model or the GPUs"
        elif cluster.gpus_are_taken:
            no_model = "other work holds the GPUs that the replicas need"
        elif findings.problems("disks"):
            no_model = "the model and its weights might fill a disk"
        if no_model:
            tasks = {label: own for label, own in tasks.items() if not config.taskset(label).model_names()}

        self._reporter.say("running a task under oracle")
        with findings.trying("oracle", "mend that; a run would stop in the same way"):
            usable = await check_oracle(self._source, config, tasks, scratch.uri, findings, self._reporter)
        findings.skip_rest("no taskset has a task that it can run", ["oracle"])
        await cluster.check_nodes()  # One that came for that task may be gone by the time the model has started.
        if no_model or not config.engines:
            return findings.skip_rest(no_model or "the config calls no model", _OF_THE_MODEL)

        held_out = {taskset.label for taskset in config.held_out}
        usable = {label: task for label, task in usable.items() if label not in held_out}
        for label in (taskset.label for taskset in config.tasksets if taskset.label not in usable):
            findings.skip("rollout", f"{label} has no task that is known to work")
        if self._mode != "serve":
            findings.skip("weights", "the config has no [serve] section; to rehearse `serve`, add serve.steps=1")
        self._reporter.say("starting the model, and sampling a rollout")
        source = sampling_source(self._source, config, list(usable), f"{scratch.uri}/sampled")
        try:
            await Sampling(source, run_context.source.folder, self._mode, usable, findings, self._reporter).check()
        except FarmError as error:
            at = next((check for check in _OF_THE_MODEL if not findings.passed(check)), "weights")
            findings.problem(at, str(error), "mend that; a run would stop in the same way")
            return findings.skip_rest("the rehearsal stopped before it", _OF_THE_MODEL)
        return None


def check_creates_once(scratch: RunFolder, findings: Findings) -> None:
    if [scratch.create("lease/once", b"") for _ in range(2)] != [True, False]:
        why = "the storage overwrites a file that is to be made only if absent, so commits are not safe"
        findings.problem("storage", why, "use storage that honours If-None-Match, as S3 and GCS do")


def _remove(scratch: RunFolder, only: str) -> None:
    """The files that have `only` in their path."""
    if scratch.local and not only:
        shutil.rmtree(scratch.local, ignore_errors=True)
        return
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(scratch.delete, [path for path in scratch.list() if only in path]))
