"""Reads from a task's files what it needs of a container that not every runtime has."""

import re
from collections.abc import Iterable
from pathlib import Path

from rollout_farm.runtimes.spec import Need

_COMMAND = r"(?m)^(?![ \t]*#)(?:.*[;&|(])?[ \t]*(?:(?:RUN|sudo|then|do)[ \t]+)*(?:/\S*/)?"
_SETCAP, _MKNOD = re.compile(_COMMAND + r"setcap\s"), re.compile(_COMMAND + r"mknod\s[^;&|\n]*\s[bcu]\s")


def find_needs(dockerfile: Path | None, scripts: Iterable[Path]) -> dict[Need, Path]:
    """Each with the file that shows it. The Dockerfile beside a prebuilt image is taken to be that image's."""
    needs: dict[Need, Path] = {}
    for path in filter(Path.is_file, [*filter(None, [dockerfile]), *scripts]):
        text = path.read_text("latin-1")
        if "setcap" in text and _SETCAP.search(text):
            needs["setcap"] = path
        if "mknod" in text and _MKNOD.search(text):
            needs["mknod"] = path
        entrypoints = re.findall(r"(?im)^\s*ENTRYPOINT\s+(.*)", text) if path == dockerfile else []
        if entrypoints and entrypoints[-1].strip('[]" \r'):
            needs["ENTRYPOINT"] = path
    return needs
