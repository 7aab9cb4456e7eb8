"""A runtime and a harness whose node misbehaves when the test says so, by a file in the folder `control`."""

import os
import time

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.harnesses.bash import Bash
from rollout_farm.runtimes.subprocess import Subprocess
from rollout_farm.settings import ConfigPath
from rollout_farm.store.folder import RunFolder

_writing = RunFolder.writing


class Moody(Subprocess):
    control: ConfigPath

    def model_post_init(self, context):
        def slowly(folder, path):
            while path.startswith("traces/") and (self.control / "hold-disk").exists():
                time.sleep(0.1)
            return _writing(folder, path)

        RunFolder.writing = slowly

    async def probe(self):
        if (self.control / f"hold-docker-{os.environ.get('LOCAL_NODE')}").exists():
            raise ConfigError("Docker does not answer")


class Fetched(Bash):
    """A harness that has to be installed."""

    control: ConfigPath

    async def install(self):
        if (self.control / f"hold-npm-{os.environ.get('LOCAL_NODE')}").exists():
            raise Failure("harness", "`npm ci` failed: ECONNRESET")
        return ()
