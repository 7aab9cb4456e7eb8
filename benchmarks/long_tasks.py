"""A taskset whose one tool gives page after page of Python's standard library."""

import functools
import sysconfig
from pathlib import Path

import rollout_farm as rf


@functools.cache
def _library():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(encoding="ascii", errors="ignore") for path in paths)


class Pages(rf.Taskset):
    count: int
    characters: int

    def tasks(self):
        for number in range(self.count):
            yield rf.Task(id=str(number), prompt=f"Read part {number} of the library.")

    @rf.tool
    async def read(self, page: int) -> str:
        """Read a page.

        Args:
            page: Its number.
        """
        return _library()[page * self.characters % (len(_library()) - self.characters) :][: self.characters]

    @rf.reward(isolated=False)
    def finished(self, trace: rf.Trace) -> float:
        return float(trace.last_reply == "Done.")
