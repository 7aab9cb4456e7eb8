"""Rewrites a Dockerfile so that the engine downloads nothing for it but images.

The engine itself fetches the URL of an `ADD`, from the node's network. So we fetch it, and the line becomes a `COPY`.
Every other source gets `./` before it, which keeps it a path whatever the engine makes of its variables and quotes.
Only the classic builder can join our network, so what is BuildKit's is rewritten too, or refused.
"""

import json
import posixpath
import re
import shlex
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.runtimes.docker.buildkit import feature_in, foreign_syntax, platform_arguments
from rollout_farm.runtimes.docker.heredocs import Heredoc, as_one_line, take_heredocs
from rollout_farm.runtimes.docker.images import Build
from rollout_farm.text_files import read_text

_INSTRUCTION = re.compile(r"\s*(ONBUILD\s+(?:--\S*\s+)*)?(\w+)\s+(.*)", re.IGNORECASE | re.DOTALL)
_FLAGS = re.compile(r"""((?:--[\w-]+(?:=(?:[^\s"'\\]*|"[^\s"\\]*"))?\s+)*)(.*)""", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::([-+])([^{}]*))?\})")
_HINTS = re.compile(r"--(mount|network|security|link|start-interval)(=\S*)?\s+")
"""Flags that make no difference to an image's files, of those that `feature_in` lets through."""
_CONTINUED = re.compile(r"(?<!\\)\\[ \t]*\r*$")


@dataclass(frozen=True, slots=True)
class Fetch:
    url: str
    name: str
    image: str
    """The image that must hold the download, as `/name`."""
    mode: int
    sha256: str | None


@dataclass(frozen=True, slots=True)
class Inline:
    """A file that a here-document gives, which `image` must hold as `/name`."""

    content: bytes
    mode: int
    name: str
    image: str


class Dockerfile:
    def __init__(self, build: Build, under_policy: bool = True) -> None:
        """Under no policy, the engine may download what it likes."""
        self.fetches: list[Fetch] = []
        self.inlines: list[Inline] = []
        self.contexts: dict[int, str] = {}
        """For each mode of a `COPY --chmod`, the image that must hold the build's context with that mode."""
        self.bases: dict[str, str | None] = {}
        """The images in `FROM` lines, each with its platform."""
        self.copied_from: list[str] = []
        """The images in `COPY --from` flags."""
        self._build, self._path = build, build.context / build.dockerfile
        self._under_policy = under_policy
        self._variables = platform_arguments()
        self._globals = self._variables
        self._stages = {"scratch"}
        written = read_text(self._path)
        if re.search(r"(?im)^\s*#\s*escape\s*=\s*`", written):
            if under_policy:
                raise self._refusal("its escape character is not the backslash")
            self.text = None
            return
        if syntax := foreign_syntax(written):
            raise self._needs_buildkit(syntax)
        text = "".join(self._rewrite(line, heredocs) or lines for lines, line, heredocs in _instructions(written))
        self.text = text if text != written + "\n" else None
        """The rewritten Dockerfile, or None if nothing had to change."""

    def _rewrite(self, line: str, heredocs: list[Heredoc]) -> str | None:
        if not (match := _INSTRUCTION.fullmatch(line)):
            return None
        trigger, word, rest = match[1] or "", match[2].upper(), match[3].strip()
        flags, words = _split(rest)
        if feature := feature_in(word, flags, words):
            raise self._needs_buildkit(feature)
        source = _take_flag(flags, "from")[1] if word == "COPY" and not trigger else None
        if source and not source.isdecimal() and source.lower() not in self._stages:
            self.copied_from.append(source)
        if word in ("RUN", "COPY", "ADD", "HEALTHCHECK"):
            kept, arguments = _HINTS.sub("", flags), rest.removeprefix(flags)
            if heredocs and word == "RUN":
                return f"RUN {kept}{as_one_line(arguments, heredocs)}\n"
            if heredocs:
                return "".join(f"{step}\n" for step in self._copy(word, kept, words, heredocs))
            if word == "ADD":
                return "".join(f"{trigger}{step}\n" for step in self._add(kept + arguments, may_fetch=not trigger))
            if trigger and "--chmod=" in kept:
                raise self._needs_buildkit("ONBUILD COPY --chmod")
            if (kept := self._from_context(kept)) != flags:
                return f"{trigger}{word} {kept}{arguments}\n"
        if word == "FROM" and not trigger:
            return self._from(rest)
        if word in ("ARG", "ENV") and not trigger:
            with suppress(ValueError, IndexError):
                self._assign(word, shlex.split(rest))
        return None

    def _assign(self, word: str, entries: list[str]) -> None:
        if word == "ENV" and "=" not in entries[0]:
            entries = [f"{entries[0]}={' '.join(entries[1:])}"]
        for name, has_value, value in (entry.partition("=") for entry in entries):
            value = self._expand(value) if has_value else self._globals.get(name, "")
            self._variables[name] = self._build.args.get(name, value) if word == "ARG" else value

    def _from(self, rest: str) -> str | None:
        flags, words = _split(rest)
        if not words or (len(words) > 1 and words[1].upper() != "AS"):
            return None  # Python in a here-document, or an error that the engine will name.
        self._variables = self._globals
        name = self._expand(words[0])
        if not re.fullmatch(r"\w[\w.:/@-]*", name):
            if not self._under_policy:
                return None
            raise self._refusal(f"we cannot tell the image of 'FROM {rest}'")
        platform = self._expand(flags).partition("--platform=")[2].strip()
        if name.lower() not in self._stages:
            self.bases[name] = platform or None
        self._stages.update(stage.lower() for stage in words[2:])
        self._variables = {}
        flags = f"--platform={platform} " if platform else ""
        return None if name == words[0] and "$" not in rest else f"FROM {flags}{' '.join([name, *words[1:]])}\n"

    def _add(self, rest: str, may_fetch: bool) -> Iterator[str]:
        flags, words = _split(rest)
        if len(words) < 2:
            raise self._refusal(f"'ADD {rest}' lacks a source or a destination")
        plain, mode = _take_flag(flags, "chmod")
        plain, checksum = _take_flag(plain, "checksum")
        if not self._under_policy and plain == flags:
            yield f"ADD {rest}"
            return
        for source in words[:-1]:
            if self._under_policy and may_fetch and re.match("https?://", url := self._expand(source)):
                name = posixpath.basename(unquote(re.split("[?#]", url)[0])).strip(".") or "download"
                sha256 = checksum and checksum.removeprefix("sha256:")
                self.fetches.append(fetch := Fetch(url, name, _new_image(), int(mode or "600", 8), sha256))
                yield f"COPY --from={fetch.image} {plain}{json.dumps(['/*', words[-1]])}"
            elif plain != flags:
                raise self._needs_buildkit(f"ADD {flags}{source}")
            else:
                yield f"ADD {flags}{json.dumps([f'./{source}', words[-1]])}"

    def _from_context(self, flags: str) -> str:
        """The flags of a `COPY`, with an image to copy from in place of `--chmod`."""
        flags, mode = _take_flag(flags, "chmod")
        return f"--from={self.contexts.setdefault(int(mode, 8), _new_image())} {flags}" if mode else flags

    def _copy(self, word: str, flags: str, words: list[str], heredocs: list[Heredoc]) -> Iterator[str]:
        (plain, mode), by_opening = _take_flag(flags, "chmod"), {each.opening: each for each in heredocs}
        for source in words[:-1]:
            if heredoc := by_opening.get(source):
                content = self._content(heredoc).encode()
                self.inlines.append(Inline(content, int(mode or "644", 8), heredoc.name, image := _new_image()))
                yield f"COPY --from={image} {plain}/* {words[-1]}"
            elif word == "ADD":
                yield from self._add(f"{flags}{source} {words[-1]}", may_fetch=True)
            else:
                yield f"COPY {self._from_context(flags)}{source} {words[-1]}"

    def _content(self, heredoc: Heredoc) -> str:
        def fill(match: re.Match[str]) -> str:
            if match[0].startswith("\\"):
                return match[0][1:]
            if (name := match[1] or match[2]) not in self._variables:  # It may be the base image's.
                problem = f"we cannot tell the value of ${name} in {heredoc.opening}"
                remedy = f"Set it with ARG or ENV, or write <<'{heredoc.name}' to keep the text as it is"
                raise Failure("image", f"{self._path}: {problem}. {remedy}", retry=False)
            return self._expand(match[0])

        return heredoc.content if heredoc.is_quoted else re.sub(rf"(?s)\\.|{_VARIABLE.pattern}", fill, heredoc.content)

    def _expand(self, word: str) -> str:
        def fill(match: re.Match[str]) -> str:
            value = self._variables.get(match[1] or match[2], "")
            return (value and match[4]) if match[3] == "+" else value or match[4] or ""

        return _VARIABLE.sub(fill, re.sub("[\"']", "", word))

    def _refusal(self, problem: str) -> Failure:
        remedy = "Change that, or set runtime.build_network to build it under no policy"
        return Failure("image", f"{self._path} cannot be held to a network policy: {problem}. {remedy}", retry=False)

    def _needs_buildkit(self, feature: str) -> Failure:
        remedy = "Change that, or build the image yourself and name it in the task"
        return Failure("image", f"{self._path} uses '{feature}', which takes BuildKit. {remedy}", retry=False)


def check_dockerfile(build: Build, under_policy: bool) -> None:
    """Raise ConfigError for one that we know we cannot build. One that is missing may be on other nodes."""
    try:
        if (build.context / build.dockerfile).is_file():
            Dockerfile(build, under_policy)
    except Failure as failure:
        raise ConfigError(failure.message) from None


def may_download(trigger: str) -> bool:
    """Whether an image's `ONBUILD` instruction is an `ADD` of what may not be a plain path."""
    line = "".join(line for _, line, _ in _instructions(trigger))
    match = _INSTRUCTION.fullmatch(line)
    if not match or match[2].upper() != "ADD":
        return not match
    return not all(re.fullmatch(r"[\w./*-]+", source) for source in _split(match[3].strip())[1][:-1])


def _take_flag(flags: str, name: str) -> tuple[str, str | None]:
    """The other flags, and this one's value."""
    match = re.search(rf"--{name}=(\S+)\s+", flags)
    return (flags.replace(match[0], ""), match[1].strip('"')) if match else (flags, None)


def _new_image() -> str:
    return f"localhost/rollout-farm:{uuid.uuid4().hex}"


def _instructions(text: str) -> Iterator[tuple[str, str, list[Heredoc]]]:
    """Each instruction as it is written, as one line, and its here-documents."""
    lines, joined, left = "", "", text.split("\n")
    while left:
        lines += (line := left.pop(0)) + "\n"
        if line.strip() and not line.lstrip().startswith("#"):
            joined += _CONTINUED.sub("", line)
            if not _CONTINUED.search(line):
                yield lines, joined, take_heredocs(joined, left)
                lines, joined = "", ""
    yield lines, joined, []


def _split(rest: str) -> tuple[str, list[str]]:
    """An instruction's flags, and its words."""
    match = _FLAGS.fullmatch(rest)
    assert match is not None
    with suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(match[2]), list) and all(isinstance(word, str) for word in words):
            return match[1], words
    return match[1], match[2].split()
