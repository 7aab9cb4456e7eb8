"""Makes the interpreter for an environment's package, once on each node, with the verifiers that it was written for."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import xxhash

from rollout_farm.errors import ConfigError
from rollout_farm.settings import cache_folder

_SECONDS_FOR_A_STEP = 1800
_OLDEST = (0, 1, 3)
_V1 = "verifiers>=0.4,<0.5"
_PYTHONS = ("3.12", "3.11", "3.13", "3.10")
_DATASETS_OF_THAT_TIME = "datasets<4.7"
"""It fills each part of a message with the keys of the others, and the early releases of verifiers count on that."""
# It runs in the new interpreter before the dependencies are there, so it reads the package and does not import it.
_EXAMINE = """
import importlib.metadata, importlib.util, json, pathlib, sys
found = importlib.util.find_spec(sys.argv[1])
folders = found and found.submodule_search_locations or ()
files = [file for each in folders for file in pathlib.Path(each).rglob("*.py")] or [found.origin] if found else []
print(json.dumps({
    "is_classic": any(b"def load_environment" in pathlib.Path(file).read_bytes() for file in files),
    "requires": [line for each in importlib.metadata.distributions() for line in each.requires or ()],
}))
"""


def interpreter_for(packages: Sequence[str], module: str, folder: Path) -> Path:
    """`folder` is the config's. It blocks, also while another process installs. Raises ConfigError."""
    import filelock

    located = [_located(package, folder) for package in packages]
    projects = [file.read_text() for each in located for file in _project_files(each)]
    stamps = [
        (each.stat().st_size, each.stat().st_mtime) for each in located if isinstance(each, Path) and each.is_file()
    ]
    digest = xxhash.xxh3_64_hexdigest(json.dumps([list(map(str, located)), projects, stamps, sys.version]).encode())
    venv = cache_folder("verifiers").resolve() / f"{module}-{digest}"
    try:
        with filelock.FileLock(f"{venv}.lock", timeout=3 * _SECONDS_FOR_A_STEP):
            if not (venv / "installed").exists():
                shutil.rmtree(venv, ignore_errors=True)
                _install(venv, located, module, folder)
                (venv / "installed").touch()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"could not install into {venv}: {error}") from None
    return venv / "bin/python"


def release_for(requires: Sequence[str], is_classic: bool) -> str:
    """A package names the release that it was written under as its least, and later ones have changed the interface."""
    declared = [line for line in requires if re.match(r"verifiers(?![\w.-])", line, re.I) and "extra ==" not in line]
    bounds = (
        bound for line in declared for bound in re.findall(r"[>=~]=\s*(\d+(?:\.\d+){0,2})", line.partition(";")[0])
    )
    least = max(((*map(int, bound.split(".")), 0, 0)[:3] for bound in bounds), default=())
    if not is_classic:
        _check_v1(declared, least)
        return _V1
    return "verifiers=={}.{}.{}.*".format(*max(least, _OLDEST)) if least else "verifiers<0.4"


def _check_v1(declared: Sequence[str], least: tuple[int, ...]) -> None:
    """The bridge drives v1 only under 0.4. That kept the tasks of 0.3, but those of 0.2 had another interface."""
    from packaging.requirements import InvalidRequirement, Requirement

    refusal = f"its `package` requires {' and '.join(declared)}, and a v1 taskset runs here only under verifiers 0.4"
    releases = ["0.4.0", "0.4.99", *re.findall(r"\b0\.4\.\d[\w.]*", " ".join(declared))]
    with suppress(InvalidRequirement):  # uv has the last word on it.
        allowed = [Requirement(line).specifier for line in declared]
        if not any(all(each.contains(release, prereleases=True) for each in allowed) for release in releases):
            raise ConfigError(f"{refusal}. Use a version of the package that allows 0.4")
    if least[:2] == (0, 2):
        raise ConfigError(
            f"{refusal}, where one written for 0.2 may score differently. If it works there, add {_V1!r} to `package`"
        )


def _install(venv: Path, packages: Sequence[str | Path], module: str, folder: Path) -> None:
    from uv import find_uv_bin

    def run(*command: str | Path) -> str:
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_SECONDS_FOR_A_STEP)
        if ran.returncode:
            raise ConfigError(f"its `package` could not be installed:\n{ran.stderr.strip()[-2000:]}")
        return ran.stdout

    uv, python = find_uv_bin(), venv / "bin/python"
    # A folder is installed in place, as many environments keep data beside their code and leave it out of a wheel.
    named = [word for each in packages for word in (["-e"] * bool(_project_files(each)) + [_from_hub(str(each))])]
    run(uv, "venv", "--quiet", "--no-project", "--python", _python_for(packages), venv)
    run(uv, "pip", "install", "--quiet", "--python", python, "--no-deps", *named)
    is_named = any(re.match(r"verifiers(\[.*\])?\s*[<>=~!@]", str(each), re.I) for each in packages)
    examined = json.loads(run(python, "-c", _EXAMINE, module))
    release = [] if is_named else [release_for(**examined)]
    install = [uv, "pip", "install", "--quiet", "--python", str(python), *named, *release]
    run(*install)
    if re.match(r"0\.1\.\d\b", run(python, "-c", "import importlib.metadata as m; print(m.version('verifiers'))")):
        with suppress(ConfigError):  # The package itself needs a later one.
            run(*install, _DATASETS_OF_THAT_TIME)


def _python_for(packages: Sequence[str | Path]) -> str:
    """Ours, unless a folder's project needs another, which uv then finds or downloads."""
    import tomllib

    from packaging.specifiers import SpecifierSet

    for file in (file for each in packages for file in _project_files(each) if file.suffix == ".toml"):
        try:
            needed = str(tomllib.loads(file.read_text()).get("project", {}).get("requires-python", ""))
            if not SpecifierSet(needed).contains("{}.{}.{}".format(*sys.version_info)):
                # Left to itself, uv would download the newest, for which older dependencies have no wheels.
                return next((each for each in _PYTHONS if SpecifierSet(needed).contains(f"{each}.99")), needed)
        except ValueError as error:
            raise ConfigError(f"{file}: {error}") from None
    return sys.executable


def _located(package: str, folder: Path) -> str | Path:
    if not package.startswith((".", "/", "~")):
        return package
    if not (path := (folder / Path(package).expanduser()).resolve()).exists():
        raise ConfigError(f"its `package` {path} does not exist")
    return path


def _project_files(package: str | Path) -> list[Path]:
    files = [package / name for name in ("pyproject.toml", "setup.py")] if isinstance(package, Path) else []
    return [file for file in files if file.is_file()]


def _from_hub(package: str) -> str:
    """The URL of the wheel of "hub:owner/name@version". Any other requirement stays as it is."""
    if not package.startswith("hub:"):
        return package
    try:
        from prime_sandboxes import Config
    except ImportError:
        raise ConfigError(f"{package!r} needs Prime's SDK: pip install 'rollout-farm[prime]'") from None
    name, _, version = package.removeprefix("hub:").partition("@")
    try:
        with urlopen(f"{Config().base_url}/api/v1/environmentshub/{name}/@{version or 'latest'}", timeout=60) as reply:
            details = json.load(reply)
    except (OSError, ValueError) as error:
        raise ConfigError(f"the Environments Hub did not give {name!r}: {error}") from None
    url = str(details.get("data", details).get("wheel_url"))
    if not url.startswith(("https://", "http://")):
        raise ConfigError(f"{name!r} has no public wheel; fetch it with `prime env pull`, and give its folder")
    return url
