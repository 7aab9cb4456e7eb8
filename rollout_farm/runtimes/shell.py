"""`exec` and `spawn`, for any sandbox that can start a shell and kill its descendants."""

import asyncio
import posixpath
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.runtimes.base import MAX_OUTPUT, Process, Result, Sandbox
from rollout_farm.runtimes.channels import Channel, Sink
from rollout_farm.runtimes.idle_shells import IdleShells
from rollout_farm.runtimes.jobs import KILLED, REPEATER, WRAPPER, ShellJob, input_line, job_line
from rollout_farm.runtimes.output import Output
from rollout_farm.runtimes.shielding import finish

START_TIMEOUT = 120
_IDLE_TIMEOUT = 5


class ShellSandbox(Sandbox):
    def __init__(self, workdir: str, env: Mapping[str, str]) -> None:
        self.workdir = workdir
        self._env = dict(env)
        self._idle = IdleShells()

    @abstractmethod
    async def _start(self, argv: Sequence[str], user: str | None, service: str) -> Channel: ...

    @abstractmethod
    async def _kill(self, job: ShellJob, service: str) -> None:
        """End the job's shell and all its descendants, in bounded time."""

    async def _check_stream(self, channel: Channel) -> None:
        """A command's stream has ended too soon. Raise Failure unless its shell was killed."""

    async def _explain(self, failure: Unexplained) -> Failure:
        """A plain Failure in place of `failure`, if there is evidence that the fault lies outside."""
        evidence = await self.evidence()
        if evidence.over_limit:
            return Unexplained("sandbox", f"{failure.message}: {evidence.over_limit}")
        return Failure("sandbox", f"{failure.message}: {evidence.outside}") if evidence.outside else failure

    @asynccontextmanager
    async def _explaining(self) -> AsyncIterator[None]:
        try:
            yield
        except Unexplained as failure:
            raise await self._explain(failure) from failure.__cause__

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = 600,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        user: str | None = None,
        stdin: bytes = b"",
        max_output: int = MAX_OUTPUT,
        service: str = "main",
    ) -> Result:
        try:
            line = self._line(command, env, workdir, service)
        except ValueError as error:
            return Result(126, "", f"{error}\n")
        stdout, stderr = Output(max_output), Output(max_output)
        try:
            code = await self._run(line, [stdin], stdout.add, stderr.add, timeout, user, service)
        except asyncio.CancelledError as cancellation:
            # Not a subclass with fields: `asyncio.timeout` would not know it for its own.
            cancellation.add_note(stdout.text())
            cancellation.add_note(stderr.text())
            raise
        return Result(
            KILLED if code is None else code,
            stdout.text(),
            stderr.text(),
            timed_out=code is None,
            truncated=stdout.truncated or stderr.truncated,
        )

    @asynccontextmanager
    async def spawn(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stderr: Sink | None = None,
    ) -> AsyncIterator[Process]:
        try:
            line = self._line(command, env, None, "main")
        except ValueError as error:
            raise Failure("sandbox", str(error), retry=False) from None
        chunks: asyncio.Queue[bytes] = asyncio.Queue(64)
        async with self._explaining():
            job = await self._launch(line, None, chunks.put, stderr or Output(0).add, user, "main")
        process = _Spawned(job, chunks, asyncio.create_task(self._wait(job)))
        try:
            yield process
        finally:
            process.close()
            await finish(self._kill(job, "main"))

    async def _launch(
        self, line: bytes, stdin: bytes | None, stdout: Sink, stderr: Sink, user: str | None, service: str
    ) -> ShellJob:
        """No command runs before its shell has answered, so a stream that ends sooner can be tried again."""

        async def start(job: ShellJob, patience: float, may_fail: Callable[[], bool]) -> bool:
            try:
                await job.start(line, stdin, stdout, stderr, patience)
                return True
            except BaseException as error:
                may_retry = isinstance(error, Unexplained) and may_fail()
                try:
                    await finish(self._kill(job, service))
                finally:
                    job.close()
                if not may_retry:
                    raise
                return False

        idle = await self._idle.take(user) if service == "main" else None
        if idle and await start(idle, _IDLE_TIMEOUT, lambda: True):
            return idle
        job = ShellJob(await self._start(REPEATER if stdin else WRAPPER, user, service))
        if not await start(job, START_TIMEOUT, lambda: job.has_ended):
            job = ShellJob(await self._start(WRAPPER, user, service))
            await start(job, START_TIMEOUT, lambda: False)
        return job

    async def _wait(self, job: ShellJob) -> int:
        """The exit code of a spawned command."""
        code = await job.wait()
        if job.was_cut_short:
            await self._check_stream(job.channel)
        return KILLED if code is None else code

    def _path(self, path: str) -> str:
        return posixpath.join(self.workdir, path)

    def _line(
        self, command: str | Sequence[str], env: Mapping[str, str] | None, workdir: str | None, service: str
    ) -> bytes:
        if service != "main":  # A sidecar keeps its own environment and folder.
            return job_line(command, env or {}, workdir or ".")
        return job_line(command, {**self._env, **(env or {})}, self._path(workdir) if workdir else self.workdir)

    async def _run(
        self,
        line: bytes,
        stdin: Iterable[bytes],
        stdout: Sink,
        stderr: Sink,
        timeout: float | None,
        user: str | None,
        service: str = "main",
    ) -> int | None:
        """The exit code, or None after a timeout."""
        may_keep = self._idle.are_kept and service == "main" and isinstance(stdin, Sequence)
        whole = input_line(b"".join(stdin)) if may_keep else None
        async with self._explaining():
            job = await self._launch(line, whole, stdout, stderr, user, service)
            feeding, code, timed_out = None if whole else asyncio.create_task(_feed(job.channel, stdin)), None, False
            try:
                async with asyncio.timeout(timeout):
                    code = await job.wait()
                if job.was_cut_short:
                    await self._check_stream(job.channel)
            except TimeoutError:
                timed_out = True
            finally:
                if feeding:
                    feeding.cancel()
                try:
                    if code is None:
                        await finish(self._kill(job, service))
                finally:
                    if whole and code is not None:
                        self._idle.give(user, job)
                    else:
                        job.close()
            if code in (None, KILLED) and not await self.alive():
                raise Unexplained("sandbox", "the sandbox ended while a command ran")
        return KILLED if code is None and not timed_out else code


async def _feed(channel: Channel, chunks: Iterable[bytes]) -> None:
    with suppress(OSError):  # A command need not read its input.
        for chunk in chunks:
            await channel.write(chunk)
    channel.close_stdin()


class _Spawned:
    def __init__(self, job: ShellJob, chunks: asyncio.Queue[bytes], ended: asyncio.Task[int]) -> None:
        self._job = job
        self._chunks = chunks
        self._ended = ended
        self._ended.add_done_callback(lambda _: chunks.put_nowait(b"") if chunks.empty() else None)

    async def write(self, data: bytes) -> None:
        try:
            await self._job.channel.write(data)
        except OSError:
            raise BrokenPipeError("the command no longer reads its input") from None

    async def close_stdin(self) -> None:
        self._job.channel.close_stdin()

    async def read(self) -> bytes:
        return b"" if self._ended.done() and self._chunks.empty() else await self._chunks.get()

    async def wait(self) -> int:
        await asyncio.wait([self._ended])
        return KILLED if self._ended.cancelled() else self._ended.result()

    def close(self) -> None:
        self._ended.cancel()
        self._ended.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        self._job.close()
