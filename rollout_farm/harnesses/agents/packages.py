"""What an agent is made of, and the lists under pins/ that give the exact version of every part."""

import json
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile

from rollout_farm.errors import ConfigError, Failure

STEP_TIMEOUT = 900
PYPI_LIST, NPM_LIST, CONDA_LIST = "requirements.txt", "package-lock.json", "conda.txt"
CONDA_FORGE = ("--override-channels", "--channel", "conda-forge")
# Wheels for this node's own glibc may be too new for an image, and what is built from source differs between nodes.
_WHEELS = ["--only-binary=:all:"]
if sys.platform == "linux":
    _WHEELS.append(f"--python-platform={platform.machine()}-manylinux_2_28")


@dataclass(frozen=True, slots=True, kw_only=True)
class Packages:
    """What is asked of each registry. The lists add all that these depend on."""

    name: str
    version: str
    npm: str | None = None
    """The agent's name there."""
    programs: tuple[str, ...] = ()
    """Patterns of files in its npm package that it would make executable as it runs, which a mount forbids."""
    pypi: tuple[str, ...] = ()
    from_source: tuple[str, ...] = ()
    """PyPI packages that have no wheel, and hold nothing but Python."""
    unused: tuple[str, ...] = ()
    """Large PyPI dependencies of parts that we never run, which are left out."""
    conda: tuple[str, ...] = ()
    """Its interpreter, and programs that an image may lack."""

    @property
    def pins(self) -> Path:
        return Path(__file__).with_name("pins") / self.name

    @property
    def wheels(self) -> list[str]:
        """The options that tell uv which builds to take."""
        return [*_WHEELS, *(f"--no-binary={name}" for name in self.from_source)]

    def pinned(self, conda_package: str) -> str:
        """The listed version of a conda package."""
        return dict(line.split("==") for line in (self.pins / CONDA_LIST).read_text().split())[conda_package]

    def resolve(self, lists: Path) -> None:
        """Make the npm and PyPI lists in `lists` fit this version. What they hold stays, where this version allows."""
        from uv import find_uv_bin

        if self.npm:
            manifest = {"name": "agent", "dependencies": {self.npm: self.version}}
            (lists / "package.json").write_text(json.dumps(manifest, indent=2) + "\n")
            options = ["--package-lock-only", "--omit-lockfile-registry-resolved", "--save-exact"]
            run_npm(lists, "install", *options, f"{self.npm}@{self.version}")
        if self.pypi:
            options = ["--no-header", "--no-annotate", f"--python-version={self.pinned('python')}", *self.wheels]
            with NamedTemporaryFile("w", suffix=".txt") as unused:
                print(*(f"{name}; python_version < '0'" for name in self.unused), sep="\n", file=unused, flush=True)
                options += [f"--overrides={unused.name}", "-o", PYPI_LIST]
                run(lists, find_uv_bin(), "pip", "compile", *options, "-", stdin="\n".join(self.pypi))


@cache
def digest(lists: Path) -> str:
    files = sorted(file for file in lists.iterdir() if file.is_file())
    return sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:12]


def run_npm(folder: Path, *arguments: str) -> None:
    npm = shutil.which("npm")
    if npm is None:
        raise ConfigError("installing this agent needs npm on this node: install it, or set the harness's `path`")
    run(folder, npm, "--prefix", str(folder), "--ignore-scripts", "--no-audit", "--no-fund", *arguments)


def run(folder: Path, *command: str, stdin: str = "") -> None:
    """Raises Failure, not ConfigError: a registry that fails this node now may serve another, or this one later."""
    step = " ".join([Path(command[0]).name, *command[1:]])
    try:
        # The umask lets a sandbox's user, who may be anyone, read what is installed.
        done = subprocess.run(
            command, cwd=folder, input=stdin.encode(), capture_output=True, timeout=STEP_TIMEOUT, umask=0o022
        )
    except subprocess.TimeoutExpired:
        raise Failure("harness", f"`{step}` took more than {STEP_TIMEOUT} s") from None
    if done.returncode != 0:
        output = (done.stdout + done.stderr)[-2000:].decode(errors="replace").strip()
        raise Failure("harness", f"`{step}` failed:\n{output}")
