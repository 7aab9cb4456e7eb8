"""Hosted data sets, from a stand-in for the hub that Harbor's own client must read alike."""

import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.task import Refused
from tests.tasksets.harbor.folders import ask_harbor, harbor, rewards, tasks_in, write_task

HASHES = {"open": "a" * 64, "closed": "b" * 64}
TOKEN = "Bearer exchanged"
HARBORS_CLIENT = """
import asyncio, pathlib
from harbor.registry.client.package import PackageDatasetClient
from harbor.db.client import RegistryDB
from harbor.storage.supabase import SupabaseStorage
async def main():
    for dataset in given["datasets"]:
        [task] = (await PackageDatasetClient().get_dataset_metadata(dataset)).task_ids
    version = await RegistryDB().resolve_task_version(task.org, task.name, task.ref)
    await SupabaseStorage().download_file(version.archive_path, pathlib.Path(given["file"]))
    return task.get_name()
answer = asyncio.run(main())
"""


class Hub(BaseHTTPRequestHandler):
    """`acme/small` has the task `open`. `acme/mixed` also has `closed`, which takes the key `right`."""

    def do_GET(self):
        url, hub = urlsplit(self.path), self.server
        query, body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, is_known = json.loads(body or "{}"), self.headers["Authorization"] == TOKEN
        hub.asked.append((self.command, url.path, query, body, self.headers["apikey"], self.headers["Authorization"]))
        status, answer, name = 200, [], query.get("package.name", "").removeprefix("eq.")
        version = {"id": name, "content_hash": "c" * 64, "package": {}}
        match url.path.rpartition("/")[2]:
            case "api-key-exchange":
                status, answer = 200 if body == {"api_key": "right"} else 401, {"access_token": "exchanged"}
            case "dataset_version_tag" if name != "missing":
                answer = [{"dataset_version": version, "package": {}}]
            case "dataset_version":
                answer = [version]
            case "dataset_version_task":
                for task in ["open", "closed"][: 1 + (query["dataset_version_id"] == "eq.mixed")]:
                    shown = {"content_hash": HASHES[task], "package": {"name": task, "org": {"name": "acme"}}}
                    answer.append(
                        {"task_version_id": task, "task_version": shown if task == "open" or is_known else None}
                    )
                answer = answer[int(query["offset"]) :][: int(query["limit"])]
            case "resolve_task_version":
                answer = {"id": "1", "archive_path": "acme/dist.tar.gz", "content_hash": HASHES[body["p_name"]]}
            case "dist.tar.gz":
                answer = hub.archive
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def packed(folder, prefix=""):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            tar.add(path, prefix + str(path.relative_to(folder)))
    return buffer.getvalue()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.archive = [], packed(write_task(tmp_path / "source", agent="Hosted."))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HARBOR_SUPABASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HARBOR_API_KEY", raising=False)
        yield server
        server.shutdown()


@pytest.mark.heavy
def test_we_ask_the_hub_what_harbors_client_asks(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    datasets = ["acme/small", "acme/small@2.0", "acme/small@3", f"acme/small@sha256:{'c' * 64}"]
    name = ask_harbor(HARBORS_CLIENT, {"datasets": datasets, "file": str(tmp_path / "theirs")})
    theirs, hub.asked = [each for each in hub.asked if not each[1].endswith("_file")], []
    assert [task.id for dataset in datasets for task in tasks_in(tmp_path, dataset=dataset)] == [name] * 4
    assert sorted(hub.asked, key=_order) == sorted(theirs, key=_order)


def _order(request):
    return json.dumps(request, sort_keys=True)


@pytest.mark.heavy
async def test_a_hosted_task_is_solved(hub, play, base_image):
    assert rewards(await play("oracle", path=None, dataset="acme/small", image=base_image)) == {"acme/open": 1}


def test_another_node_fetches_the_same_version_once(hub, tmp_path, monkeypatch):
    [task] = tasks_in(tmp_path, dataset="acme/small")
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "other"))
    hub.asked.clear()
    for _ in range(2):
        assert harbor(tmp_path, dataset="acme/small").localize(task).plan.folder.is_relative_to(tmp_path / "other")
    assert [body.get("p_ref") for _, _, _, body, *_ in hub.asked] == [f"sha256:{HASHES['open']}", None]


@pytest.mark.heavy
def test_a_private_task_is_refused_alone_until_there_is_a_key(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("rollout_farm.tasksets.harbor.hub._PAGE", 1)
    task, refused = harbor(tmp_path, dataset="acme/mixed").tasks()
    assert task.prompt == "Hosted." and isinstance(refused, Refused) and "set HARBOR_API_KEY" in refused.cause
    monkeypatch.setenv("HARBOR_API_KEY", "right")
    assert [task.id for task in tasks_in(tmp_path, dataset="acme/mixed")] == ["acme/closed", "acme/open"]
    monkeypatch.setenv("HARBOR_API_KEY", "wrong")
    with pytest.raises(ConfigError, match="does not accept HARBOR_API_KEY"):
        tasks_in(tmp_path, dataset="acme/mixed")


@pytest.mark.parametrize(("dataset", "message"), [("acme/missing", "no data set"), ("a/b/c", "should be org/name")])
def test_a_wrong_name_is_an_error(hub, tmp_path, dataset, message):
    with pytest.raises(ConfigError, match=message):
        tasks_in(tmp_path, dataset=dataset)


def test_a_bad_archive_refuses_its_task_and_writes_nothing_outside(hub, tmp_path):
    for archive in (b"junk", hub.archive[:100], packed(tmp_path / "source", "../../../out/")):
        hub.archive = archive
        [refused] = harbor(tmp_path, dataset="acme/small").tasks()
        assert "could not be read from Harbor's hub" in refused.cause
    assert not (tmp_path / "out").exists()
