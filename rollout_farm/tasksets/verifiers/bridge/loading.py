"""Finds an environment's package, and which generation of verifiers it was written for."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from .messages import Fault, Json

# From the first up to, but without, the second.
_CLASSIC = ((0, 1, 3), (0, 4))
_V1 = ((0, 4), (0, 5))


def refusal(reason: str) -> Fault:
    return Fault("config", reason, retry=False)


def load(env: str, args: Json, env_config: Json, split: str | None) -> Any:
    python = shlex.quote(sys.executable)
    name = env.rpartition("/")[2].partition("@")[0].replace("-", "_").lower()
    try:
        version = importlib.metadata.version("verifiers")
    except importlib.metadata.PackageNotFoundError:
        raise refusal(
            f"{sys.executable} lacks verifiers. Set `package`, or set `python` to an interpreter that has it, or run: "
            f"uv pip install --python {python} verifiers ('verifiers==0.3.1' for a `load_environment` environment)"
        ) from None
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:3])
    if not _CLASSIC[0] <= release < _V1[1]:
        raise refusal(
            f"{sys.executable} has verifiers {version}, and only 0.1.3 to 0.4 are supported. Run: "
            f"uv pip install --python {python} 'verifiers>=0.1.3,<0.5'"
        )
    is_v1 = release >= _V1[0]
    built_in = is_v1 and importlib.util.find_spec(f"verifiers.v1.tasksets.{name}")
    if not built_in and not _find(name):
        hub = f"prime env install {shlex.quote(env)}, with that environment active, or " if "/" in env else ""
        raise refusal(f"{sys.executable} has no module {name!r}. Run: {hub}uv pip install --python {python} PACKAGE")

    older = f"For a `load_environment` environment, run: uv pip install --python {python} 'verifiers==0.3.1'"
    try:
        module = importlib.import_module(built_in.name if built_in else name)
    except (ImportError, AttributeError) as error:
        fault = Fault.of("config", error, f"importing {name}")
        lacking = isinstance(error, ModuleNotFoundError) and "verifiers" not in str(error)
        hints = [f"Install what it needs with: uv pip install --python {python} PACKAGE"] * lacking + [older] * is_v1
        raise refusal(". ".join([fault.message, *hints])) from error

    if is_v1:
        if hasattr(module, "load_environment") and not hasattr(module, "__all__"):
            raise refusal(f"verifiers {version} runs only v1 tasksets. {older}")
        if split:
            raise refusal("`split` is for `load_environment` environments; a v1 taskset takes its own in `args`")
        from .v1 import Host

        return Host(env, args, env_config)
    if not hasattr(module, "load_environment"):
        raise refusal(
            f"{name} has no `load_environment`, and a v1 taskset does not run here under verifiers {version}. "
            "For one that works under 0.4, name no other release in `package`, or run: "
            f"uv pip install --python {python} 'verifiers>=0.4,<0.5'"
        )
    if env_config:
        raise refusal("`env_config` is for v1 tasksets; a `load_environment` environment takes `args`")
    from .classic import Host as ClassicHost

    return ClassicHost(name, args, split)


def _find(name: str) -> bool:
    """An installed module wins over one beside the config, which is the working folder."""
    if importlib.util.find_spec(name):
        return True
    folder = Path.cwd()
    if not ((folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file()):
        return False
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = str(folder)  # For its tool servers, which are processes of their own.
    return True
