"""The first process of an isolated sandbox: a shell that kills process trees on request, and exits when we hang up.

It uses the shell's built-ins alone, so it works in any image and when a fork bomb has taken every pid.
"""

import asyncio
from contextlib import suppress

from rollout_farm.runtimes.channels import Channel
from rollout_farm.runtimes.output import Output

TIMEOUT = 60

# `end` stops each process that bears the job's mark (see jobs.py) or whose parent is stopped, until it finds no more,
# and then kills them all. The outer shell reaps orphans while it waits, and no signal from inside can reach a pid 1.
_SCRIPT = r"""
end() {
  doomed=' ' more=1
  while [ "$more" ]; do
    more=
    for folder in /proc/[0-9]*; do
      pid=${folder#/proc/} hit=
      case $doomed in *" $pid "*) continue;; esac
      while read -r _ name _ value _; do
        [ "$name" = resident ] && { [ "$value" = "$bytes" ] && hit=1; break; }
      done <"$folder/limits"
      if [ ! "$hit" ] && read -r stat <"$folder/stat"; then
        set -- ${stat##*) }
        case $doomed in *" $2 "*) hit=1;; esac
      fi
      [ "$hit" ] && { kill -STOP "$pid"; doomed="$doomed$pid " more=1; }
    done
  done
  kill -KILL $doomed
}
trap : HUP INT QUIT TERM
until (
  while read -r mark; do
    bytes=$((mark * 1024))
    [ "$mark" = 0 ] || end 2>/dev/null
    echo "done $mark"
  done
  exit 0
); do :; done
"""
INIT = ("/bin/sh", "-c", _SCRIPT)


class Init:
    """The client of a sandbox's first process, which runs `INIT` at the other end of `channel`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._received = b""
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()
        self._output = Output(2000)
        self.closed = False
        """Whether we closed the channel while the process was still running."""
        self._pump = asyncio.create_task(channel.pump(self._receive, self._output.add))
        self._pump.add_done_callback(lambda _: self._changed.set())

    @property
    def error_output(self) -> str:
        return self._output.text().strip() or "its first process ended or does not answer"

    @property
    def lost(self) -> bool:
        """Whether its stream has ended, and not by our doing."""
        return self._pump.done() and not self.closed

    async def answers(self) -> bool:
        return await self.kill(0)

    async def kill(self, mark: int) -> bool:
        """Kill the job that bears `mark`. False if the sandbox has ended or does not answer."""
        answer = f"done {mark}\n".encode()
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT), self._lock:
                self._received = b""
                while answer not in self._received and not self._pump.done():
                    self._changed.clear()
                    with suppress(OSError):
                        await self._channel.write(f"{mark}\n".encode())
                    # Asked again now and then, since a `kill -9 -1` inside can take the request with it.
                    with suppress(TimeoutError):
                        async with asyncio.timeout(5):
                            while answer not in self._received and not self._pump.done():
                                await self._changed.wait()
                                self._changed.clear()
                return answer in self._received
        return False

    def close(self) -> None:
        self.closed |= self._pump.cancel()
        self._channel.close()

    async def _receive(self, data: bytes) -> None:
        # Programs in containers often log to /proc/1/fd/1, so there may be more than answers here.
        self._received = self._received[-4096:] + data
        self._changed.set()
