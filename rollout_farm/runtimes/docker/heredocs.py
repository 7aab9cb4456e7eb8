"""A Dockerfile's here-documents, which only BuildKit reads, in terms that every builder knows."""

import re
from dataclasses import dataclass

_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s"'\\])+""")
_OPENING = re.compile(r"""\d*<<(-?)(["']?)([\w.-]+)\2""")


@dataclass(frozen=True, slots=True)
class Heredoc:
    opening: str
    """Such as `<<-"END"`."""
    name: str
    written: str
    """Its lines, with the closing one."""
    content: str
    is_quoted: bool


def take_heredocs(instruction: str, lines: list[str]) -> list[Heredoc]:
    """Those that `instruction` opens. Their lines are removed from the start of `lines`."""
    if not re.match(r"(?i)\s*(RUN|COPY|ADD)\s", instruction):
        return []
    heredocs = []
    for opening in filter(None, map(_OPENING.fullmatch, _WORD.findall(instruction))):
        plain = [line.removesuffix("\r").lstrip("\t" if opening[1] else "") for line in lines]
        if opening[3] in plain:
            end = plain.index(opening[3])
            written = "".join(line.removesuffix("\r") + "\n" for line in lines[: end + 1])
            content = "".join(f"{line}\n" for line in plain[:end])
            heredocs.append(Heredoc(opening[0], opening[3], written, content, bool(opening[2])))
            del lines[: end + 1]
    return heredocs


def as_one_line(command: str, heredocs: list[Heredoc]) -> str:
    """The command of a `RUN`, for whichever shell the stage has."""
    if command != heredocs[0].opening:
        script = command + "\n" + "".join(heredoc.written for heredoc in heredocs)
    elif (script := heredocs[0].content).startswith("#!"):
        return f'f=$(mktemp) && {_printing(script)} >"$f" && chmod +x "$f" && "$f" && rm -f "$f"'
    return f'eval "$({_printing(script)})"'


def _printing(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace("\n", "\\n").replace("'", "\\0047")
    return f"printf %b '{escaped}'"
