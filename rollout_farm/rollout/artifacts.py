"""The files that are stored with an attempt's score, within a bound."""

from rollout_farm.trace.secrets import Secrets

MAX_BYTES = 16 << 20
MAX_FILES = 1000
_NAMED = 20


class Artifacts:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self._first_left_out: list[str] = []
        self._left_out = 0

    @property
    def log(self) -> str:
        """What did not fit."""
        if not self._left_out:
            return ""
        names = ", ".join(self._first_left_out) + ", ..." * (self._left_out > _NAMED)
        return f"{self._left_out} left out, as an attempt keeps {MAX_FILES} files and {MAX_BYTES} bytes: {names}"

    def add(self, name: str, content: bytes, secrets: Secrets) -> None:
        """A file is kept whole or not at all. It replaces an earlier one of its name."""
        name = secrets.mask(name)
        self.files.pop(name, None)
        if len(self.files) >= MAX_FILES or len(content) + sum(map(len, self.files.values())) > MAX_BYTES:
            self._left_out += 1
            if self._left_out <= _NAMED:
                self._first_left_out.append(name)
        elif secrets and secrets.may_be_in(content):
            self.files[name] = secrets.mask(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        else:
            self.files[name] = content
