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

KILLED = 137
_NO_CODE = 999
_LONGEST_INPUT = 16 << 10
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

# - Linux has not enforced the limit on resident memory since 2.4, yet every descendant inherits it and /proc shows it.
#   So it serves as a mark by which to find them, after setsid, a double fork and `env -i` too.
# - When we stop listening, the second `cat` saves background children from SIGPIPE.
# - Input that the command left unread is drained, or Podman would drop the connection with output still in it.
# - Scripts clean up with `kill 0`, perhaps before a relay has run its first line, so relays are born ignoring it. The
#   inner trap gives the command its signals back.
# - `_rf_last` speaks for a relay that was killed or could not start. So unless a signal ends it, a shell sends a token.
# - Input that comes as a line of its own leaves the channel fit for another command.
_WRAPPER = r"""
_rf_newline='
'
_rf_relay() { PATH=/usr/bin:/bin:$PATH; cat 2>/dev/null || exec cat >/dev/null 2>&1; }
trap '' HUP INT TERM
read -r _rf_mark _rf_token _rf_has_line || exit
ulimit -m "$_rf_mark" 2>/dev/null
printf '\377%s000' "$_rf_token"
IFS= read -r _rf_job || exit
_rf_last() { trap '' PIPE; printf '\377%s999' "$_rf_token" >&2; printf '\377%s999' "$_rf_token"; exit 0; }
trap _rf_last EXIT
_rf_run() { { {
  trap : HUP INT TERM
  (exec 2>&1 >&3 3>&-; eval "$_rf_job")
  _rf_code=$?
  printf '\377%s%03d' "$_rf_token" $_rf_code >&3
  printf '\377%s%03d' "$_rf_token" $_rf_code
} 2>/dev/null | _rf_relay >&2 3>&-; } 3>&1 | _rf_relay; }
if [ "$_rf_has_line" ]; then
  IFS= read -r _rf_input && eval "printf %s $_rf_input" 2>/dev/null | _rf_run
else
  _rf_run; PATH=/usr/bin:/bin:$PATH; cat >/dev/null 2>&1
fi
"""
WRAPPER = ("/bin/sh", "-c", _WRAPPER)

# One wrapper after another, each in a session of its own, or a `kill 0` would reach what earlier commands left running.
# Its own "Killed" must not pass for a command's output.
_REPEATER = r"""
_rf_setsid=$(PATH=/usr/bin:/bin:$PATH; command -v setsid) || exec /bin/sh -c "$0"
trap : HUP INT TERM
exec 3>&2 2>/dev/null
while :; do (exec "$_rf_setsid" /bin/sh -c "$0" 2>&3 3>&-) || exit; done
"""
REPEATER = ("/bin/sh", "-c", _REPEATER, _WRAPPER)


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


def input_line(data: bytes) -> bytes | None:
    """A command's whole input as a line for the wrapper, if it is text that a shell can read quickly."""
    with suppress(UnicodeDecodeError):
        if len(data) <= _LONGEST_INPUT and b"\0" not in data:
            return f"{_quote(data.decode())}\n".encode()
    return None


def _quote(word: str) -> str:
    return shlex.quote(word).replace("\n", "'\"$_rf_newline\"'")


class ShellJob:
    """The present run of `WRAPPER`, at the other end of `channel`."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.mark = channel, 0
        self._stdout, self._stderr = _Stream(), _Stream()
        self._pump = asyncio.create_task(self._listen())

    @property
    def has_ended(self) -> bool:
        """Whether its stream has ended."""
        return self._pump.done()

    @property
    def was_cut_short(self) -> bool:
        """Whether its stream has ended with no token."""
        return self.has_ended and self._stdout.code is None

    async def start(self, line: bytes, stdin: bytes | None, stdout: Sink, stderr: Sink, patience: float) -> None:
        """`stdin` is an `input_line`. Without one, the command reads the channel."""
        self.mark, token, error_output = (1 << 40) + secrets.randbits(40), secrets.token_hex(16), Output(2000)
        for stream in (self._stdout, self._stderr):
            stream.expect(token, error_output.add)
        # The line is sent only once the shell bears its mark, so no command runs that a kill could miss.
        with suppress(OSError):
            await self.channel.write(f"{self.mark} {token} {'line' if stdin else ''}\n".encode())
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(patience):
                if not self._pump.done():
                    await self._stdout.ended.wait()
                if self._stdout.code is not None and not self._pump.done():
                    self._stdout.expect(token, stdout)
                    self._stderr.expect(token, stderr)
                    return await self.channel.write(line + (stdin or b""))
        raise Unexplained("sandbox", f"a command could not start: {error_output.text().strip() or 'no answer'}")

    async def wait(self) -> int | None:
        """The exit code, once all output is delivered. None if it never came. Raises what a sink did."""
        await self._stdout.ended.wait()
        await self._stderr.ended.wait()
        if self._pump.done() and not self._pump.cancelled():
            self._pump.result()
        return None if self._stdout.code == _NO_CODE else self._stdout.code

    async def until_shell_exits(self) -> None:
        """After `wait`. By then its relays have ended too, so nothing more of this command's can come."""
        await self._stdout.is_over.wait()
        await self._stderr.is_over.wait()

    def close(self) -> None:
        self._pump.cancel()
        self.channel.close()
        self._end_streams()

    async def _listen(self) -> None:
        try:
            await self.channel.pump(self._stdout.add, self._stderr.add)
        finally:
            self._end_streams()

    def _end_streams(self) -> None:
        for stream in (self._stdout, self._stderr):
            stream.ended.set()
            stream.is_over.set()


class _Stream:
    """Passes on what comes before the token, and reads the three digits after it."""

    def __init__(self) -> None:
        self.code: int | None = None
        self.ended, self.is_over = asyncio.Event(), asyncio.Event()

    def expect(self, token: str, sink: Sink) -> None:
        self._token, self._sink, self._held, self.code = b"\xff" + token.encode(), sink, b"", None
        self.ended.clear()
        self.is_over.clear()

    async def add(self, data: bytes) -> None:
        if not self.ended.is_set():
            await self._pass_on(data)
        else:
            self._held = (self._held + data)[-100:]
        if self._held.endswith(b"%s%d" % (self._token, _NO_CODE)):
            self.is_over.set()

    async def _pass_on(self, data: bytes) -> None:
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
