"""The bridge's first file. Run it with a socket as its standard input: the bridge serves until the other end closes."""

import importlib
import importlib.util
import os
import socket
import sys
import types
from pathlib import Path


def main() -> None:
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    folder = Path(__file__).resolve().parent
    # This interpreter may lack rollout_farm, so the one module that we need of it is loaded from its file.
    spec = importlib.util.spec_from_file_location("rollout_farm.process.rpc", folder.parents[2] / "process" / "rpc.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    # Our modules go under a package name, where they cannot hide the environment's.
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
    package = sys.modules["rollout_farm_bridge"] = types.ModuleType("rollout_farm_bridge")
    package.__path__ = [str(folder)]
    importlib.import_module("rollout_farm_bridge.server").serve(connection)


if __name__ == "__main__":
    main()
