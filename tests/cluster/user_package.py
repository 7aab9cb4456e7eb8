"""Adds a package to a `KnownRun`'s folder. It has its own class of task, an isolated reward and an engine."""

import zipfile

_ENV = """
import rollout_farm as rf
from known_tasks import Known, reward_of

from .weights import WEIGHT


class Square(rf.Task):
    number: int


class Squares(Known):
    def tasks(self):
        return (Square(id=task.id, prompt=task.prompt, number=int(task.id)) for task in super().tasks())

    @rf.reward
    def correct(self, task: Square, trace: rf.Trace) -> float:
        assert type(task) is Square
        return WEIGHT * reward_of(task.number) * trace.last_reply.startswith(f"{task.number**2},")
"""
_ENGINE = """
import rollout_farm as rf


class Scripted(rf.Engine):
    def command(self, host, port, stage):
        model = self.model
        return [*model.executable, "serve", model.name, "--host", host, "--port", str(port), *model.args]
"""


def write_package(folder, weights="WEIGHT = 1"):
    (folder / "squares").mkdir(exist_ok=True)
    for name, text in {"__init__": "", "env": _ENV, "engine": _ENGINE, "weights": weights}.items():
        (folder / f"squares/{name}.py").write_text(text)


def write_wheel(folder):
    """A library that no node has: `far_library.ONE` is 1."""
    info = "far_library-1.0.dist-info"
    with zipfile.ZipFile(path := folder / "far_library-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("far_library.py", "ONE = 1\n")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: far-library\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path
