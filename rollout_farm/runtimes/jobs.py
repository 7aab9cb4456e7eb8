"""Runs one command over a channel to a POSIX shell, which is all that an image must have.

The command and its environment travel on stdin, so they are in no argument list and no engine's records. Its end is a
token in the output, not the closing of pipes that its children may still hold.
"""

import asyncio
import re
import secrets
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.runtimes.channels import Channel, Sink
from rollout_farm.runtimes.output import Output

START_TIMEOUT = 120
KILLED = 137
_NO_CODE = 999
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

# - Linux has not enforced the limit on resident memory since 2.4, yet every descendant inherits it and /proc shows it.
#   So it serves as a mark by which to find them, after setsid, a double fork and `env -i` too.
# - When we stop listening, the second `cat` saves background children from SIGPIPE.
# - Input that the command left unread is drained, or Podman would drop the connection with output still in it.
# - Scripts clean up with `kill 0`, perhaps before a relay has run its first line, so relays are born ignoring it. The
#   inner trap gives the command its signals back.
# - `_rf_last` speaks for a relay that was killed or could not start. So unless a signal ends it, a shell sends a token.
_WRAPPER = r"""
_rf_newline='
'
_rf_relay() { PATH=/usr/bin:/bin:$PATH; cat 2>/dev/null || exec cat >/dev/null 2>&1; }
trap '' HUP INT TERM
read -r _rf_mark _rf_token || exit
ulimit -m "$_rf_mark" 2>/dev/null
printf '\377%s000' "$_rf_token"
IFS= read -r _rf_job || exit
_rf_last() { trap '' PIPE; printf '\377%s999' "$_rf_token" >&2; printf '\377%s999' "$_rf_token"; exit 0; }
trap _rf_last EXIT
{ {
  trap : HUP INT TERM
  (exec 2>&1 >&3 3>&-; eval "$_rf_job")
  _rf_code=$?
  printf '\377%s%03d' "$_rf_token" $_rf_code >&3
  printf '\377%s%03d' "$_rf_token" $_rf_code
} 2>/dev/null | _rf_relay >&2 3>&-; } 3>&1 | _rf_relay
PATH=/usr/bin:/bin:$PATH; cat >/dev/null 2>&1
"""
WRAPPER = ("/bin/sh", "-c", _WRAPPER)


def job_line(command: str | Sequence[str], env: Mapping[str, str], workdir: str) -> bytes:
    """The line that the wrapper evaluates. Raises ValueError for a command that no process can be given."""
    # Bad variables are the task's doing, and would fail every command of the agent's.
    for name, value in env.items():
        if not VARIABLE_NAME.fullmatch(name):
            raise Failure("sandbox", f"{name!r} cannot be the name of a shell's variable; rename it", retry=False)
        if "\0" in value:
            raise Failure("sandbox", f"the variable {name} holds a NUL character", retry=False)
    steps = [f"cd -- {_quote(workdir)} || exit 126"]
    if isinstance(command, str):
        steps += ["_rf_shell=$(command -v bash) || _rf_shell=/bin/sh"]
    steps += [f"export {name}={_quote(value)}" for name, value in env.items()]
    words = f'"$_rf_shell" -c {_quote(command)}' if isinstance(command, str) else " ".join(map(_quote, command))
    line = "; ".join([*steps, f"exec {words}"])
    if "\0" in line:
        raise ValueError("a command cannot hold a NUL character")
    return line.encode(errors="replace") + b"\n"


def _quote(word: str) -> str:
    return shlex.quote(word).replace("\n", "'\"$_rf_newline\"'")


class ShellJob:
    """One run of `WRAPPER`, at the other end of `channel`."""

    def __init__(self, channel: Channel, stdout: Sink, stderr: Sink) -> None:
        self.channel = channel
        self.mark = (1 << 40) + secrets.randbits(40)
        self._token = secrets.token_hex(16)
        self._sinks = (stdout, stderr)
        self._error_output = Output(2000)
        self._stdout, self._stderr = (_Stream(self._token, self._error_output) for _ in range(2))
        self._pump = asyncio.create_task(self._listen())

    @property
    def has_ended(self) -> bool:
        """Whether its stream has ended."""
        return self._pump.done()

    @property
    def was_cut_short(self) -> bool:
        """Whether its stream has ended with no token."""
        return self.has_ended and self._stdout.code is None

    async def start(self, line: bytes) -> None:
        # The line is sent only once the shell bears its mark, so no command runs that a kill could miss.
        with suppress(OSError):
            await self.channel.write(f"{self.mark} {self._token}\n".encode())
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(START_TIMEOUT):
                await self._stdout.ended.wait()
                if self._stdout.code is not None and not self._pump.done():
                    self._stdout.restart(self._sinks[0])
                    self._stderr.restart(self._sinks[1])
                    return await self.channel.write(line)
        raise Unexplained("sandbox", f"a command could not start: {self._error_output.text().strip() or 'no answer'}")

    async def wait(self) -> int | None:
        """The exit code, once all output is delivered. None if it never came. Raises what a sink did."""
        await self._stdout.ended.wait()
        await self._stderr.ended.wait()
        if self._pump.done() and not self._pump.cancelled():
            self._pump.result()
        return None if self._stdout.code == _NO_CODE else self._stdout.code

    def close(self) -> None:
        self._pump.cancel()
        self.channel.close()
        self._stdout.ended.set()
        self._stderr.ended.set()

    async def _listen(self) -> None:
        try:
            await self.channel.pump(self._stdout.add, self._stderr.add)
        finally:
            self._stdout.ended.set()
            self._stderr.ended.set()


class _Stream:
    """Passes on what comes before the token, and reads the three digits after it."""

    def __init__(self, token: str, error_output: Output) -> None:
        self._token = b"\xff" + token.encode()
        self._sink: Sink = error_output.add
        self._held = b""
        self.code: int | None = None
        self.ended = asyncio.Event()

    def restart(self, sink: Sink) -> None:
        self._sink, self._held, self.code = sink, b"", None
        self.ended.clear()

    async def add(self, data: bytes) -> None:
        if self.ended.is_set():
            return
        data = self._held + data
        cut = data.find(self._token)
        if cut < 0:
            cut = data.rfind(b"\xff", -len(self._token))
            if cut < 0 or not self._token.startswith(data[cut:]):
                cut = len(data)
        self._held = data[cut:]
        if cut:
            await self._sink(data[:cut])
        if len(digits := self._held[len(self._token) :][:3]) == 3:
            self.code = int(digits)
            self.ended.set()
