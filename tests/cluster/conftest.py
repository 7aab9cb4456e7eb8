import shutil
from pathlib import Path

import pytest


@pytest.fixture
def moody(on_cluster):
    """Like `on_cluster`, under the runtime of moody.py."""

    def make(tasks, **sections):
        run = on_cluster(tasks, runtime={"id": "moody.py:Moody", "control": "../control"}, **sections)
        shutil.copy(Path(__file__).with_name("moody.py"), run.folder)
        return run

    return make
