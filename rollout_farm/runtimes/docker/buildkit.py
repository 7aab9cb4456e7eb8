"""Tells what in a Dockerfile takes BuildKit itself, and cannot be rewritten for the classic builder."""

import platform
import re

# Each instruction's flags that the classic builder knows, or that `dockerfile.py` rewrites.
_FLAGS = {
    "RUN": r"mount=(\S*,)?type=cache(,\S*)?|network=default|security=sandbox",
    "COPY": r"(from|chown)=.*|link(=\w+)?|chmod=[0-7]+",
    "ADD": r"chown=.*|link(=\w+)?|chmod=[0-7]+|checksum=sha256:[0-9a-f]{64}",
}
_FILLED = ("ADD", "ARG", "COPY", "ENV", "EXPOSE", "FROM", "LABEL", "USER", "VOLUME", "WORKDIR")
_PATTERN_IN_VARIABLE = re.compile(r"""\\.|'[^']*'|(\$\{\w+[#%/][^}]*\})""")
_DIRECTIVE = re.compile(r"[ \t]*#\s*(\w+)\s*=\s*(.*?)\s*")
_USUAL_SYNTAX = re.compile(r"(docker\.io/)?docker/dockerfile(-upstream)?([:@].*)?")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def architecture() -> str:
    """This node's, as images name it."""
    return _ARCHITECTURES.get(platform.machine(), platform.machine())


def platform_arguments() -> dict[str, str]:
    """Those that BuildKit gives every build."""
    values = {"PLATFORM": f"linux/{architecture()}", "OS": "linux", "ARCH": architecture()}
    return {side + name: value for side in ("BUILD", "TARGET") for name, value in values.items()}


def foreign_syntax(text: str) -> str | None:
    """A `# syntax=` line that names another language than Docker's."""
    for line in text.splitlines():
        if not (directive := _DIRECTIVE.fullmatch(line)):
            break
        if directive[1].lower() == "syntax" and not _USUAL_SYNTAX.fullmatch(directive[2]):
            return line.strip()
    return None


def feature_in(word: str, flags: str, words: list[str]) -> str | None:
    """Of one instruction, without its here-documents."""
    for flag in flags.replace('"', "").split() if word in _FLAGS else ():
        if not re.fullmatch(_FLAGS[word], flag.removeprefix("--")):
            return f"{word} {flag}"
    if word == "COPY" and "--chmod=" in flags and "--from=" in flags:
        return "COPY --chmod with --from"
    for source in words[:-1] if word == "ADD" else ():
        if re.fullmatch(r"(git@|git://|ssh://).*|https?://.*\.git(#.*)?", source):
            return f"ADD of the repository {source}"
    patterns = _PATTERN_IN_VARIABLE.findall(" ".join(words)) if word in _FILLED else []
    return next((f"{word} with {pattern}" for pattern in patterns if pattern), None)
