"""The recorded turn at which a rollout begins. The driver passes this on, and the worker reads the trace."""

from dataclasses import dataclass

from rollout_farm.store.folder import RunFolder
from rollout_farm.trace.prefix import Prefix
from rollout_farm.trace.trace import Trace


@dataclass(frozen=True, slots=True)
class Origin:
    trace_id: str
    file: str
    turn: int
    """How many of the trace's replies are kept."""
    run: str | None = None
    """The run that has the file, if it is another."""
    model: str | None = None
    context_window: int | None = None
    """These two are as in `Prefix`."""

    def prefix(self, output: RunFolder) -> Prefix:
        """It reads storage, so call it on a thread."""
        from rollout_farm.store.traces import TraceFile  # `check` loads no Arrow.

        _, trace = TraceFile(output if self.run is None else RunFolder(self.run), self.file).read(self.trace_id)
        return Prefix(trace, self.turn, takes_loss=False, model=self.model, context_window=self.context_window)

    def resumed(self, lost: Trace) -> Prefix:
        """For an attempt that began here, and was interrupted after turns of its own."""
        return Prefix(lost, lost.num_turns, model=self.model, context_window=self.context_window, is_converted=True)
