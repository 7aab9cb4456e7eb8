import itertools
import json
import shutil
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollout_farm.tasksets.verifiers import connection
from tests.needs import TOOLS, need

_runs = itertools.count()


def interpreter(version):
    venv = TOOLS / f"verifiers-{version}"
    need((venv / "installed").exists(), f"verifiers {version} (.ci/install-verifiers)")
    return str(venv / "bin/python")


@pytest.fixture
def classic_python():
    return interpreter("0.3.1")


@pytest.fixture
def v1_python():
    return interpreter("0.4.0")


@pytest.fixture(scope="module")
def tmp_path(tmp_path_factory):
    """One config folder for a module, with the environments in it, so that its tests share their bridges."""
    folder = tmp_path_factory.mktemp("verifiers")
    shutil.copytree(Path(__file__).parent / "environments", folder, dirs_exist_ok=True)
    yield folder
    while connection._connections:
        connection._connections.popitem()[1].hang_up()


@pytest.fixture
def start(rig):
    """`rig`, for one verifiers taskset and with a run folder of its own."""

    async def start(taskset, script=None, group_size=1, **sections):
        run = {"output": f"out-{next(_runs)}", "group_size": group_size}
        return await rig(script, tasksets=[{"id": "verifiers", **taskset}], run=run, **sections)

    return start


@pytest.fixture
async def judge(tmp_path):
    """An API that always says "kind", at the URL in the file `judge`. Gives the models that were asked, in order."""
    asked = []

    async def answer(request):
        body = await request.json()
        asked.append(body["model"])
        said = {"role": "assistant", "content": "kind"}
        choice = {"index": 0, "finish_reason": "stop", "delta" if body.get("stream") else "message": said}
        usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
        reply = {
            "id": "1",
            "object": "chat.completion",
            "created": 0,
            "model": "m",
            "choices": [choice],
            "usage": usage,
        }
        if body.get("stream"):
            return web.Response(text=f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
        return web.json_response(reply)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    async with TestServer(app) as server:
        (tmp_path / "judge").write_text(str(server.make_url("/v1")))
        yield asked
