import aiohttp
import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.store.labels import read_labels
from rollout_farm.store.reader import open_run
from rollout_farm.view.server import viewing
from tests.view.runs import hostile_run

LABEL = {"trace_id": "first", "grade": "hack"}


@pytest.fixture
async def viewer(tmp_path, model_folder):
    run = open_run(hostile_run(tmp_path, model_folder).folder.uri)
    async with viewing([run], 0) as url, aiohttp.ClientSession(url) as http:
        yield http, url.rsplit("/", 2)[0], run


async def test_another_site_can_neither_read_nor_label(viewer):
    http, origin, run = viewer
    for headers in (
        {"Host": "other.invalid", "Origin": "http://other.invalid"},
        {"Host": "localhost.other.invalid"},
        {"Origin": "http://other.invalid"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Origin": origin, "Sec-Fetch-Site": "cross-site"},
    ):
        assert (await http.get("api/rollouts", headers=headers)).status == 403
        assert (await http.post("api/label", json=LABEL, headers=headers)).status == 403
    assert (await http.post("api/label", json=LABEL)).status == 403
    assert read_labels(run.folder) == {}
    assert (await http.post("api/label", json=LABEL, headers={"Origin": origin})).status == 200
    assert read_labels(run.folder)["first"].grade == "hack"


async def test_nothing_is_read_or_labelled_without_the_token_of_this_start(viewer):
    http, origin, run = viewer
    async with viewing([run], 0) as other:
        for start in ("/", "//", "/%C3%A9/", f"/{other.split('/')[3]}/"):
            for path in ("", "static/app.js", "api/runs", "api/trace?id=first"):
                reply = await http.get(f"{origin}{start}{path}")
                assert (reply.status, "whole address" in await reply.text()) == (403, True)
            reply = await http.post(f"{origin}{start}api/label", json=LABEL, headers={"Origin": origin})
            assert reply.status == 403
    assert read_labels(run.folder) == {}
    assert (await http.get("api/trace?id=first")).status == 200


async def test_a_link_from_elsewhere_and_a_tunnel_open_the_page(viewer):
    reply = await viewer[0].get("", headers={"Sec-Fetch-Site": "cross-site", "Host": "localhost:9000"})
    assert reply.status == 200
    assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")


async def test_bad_requests_are_told_what_is_wrong(viewer):
    http, origin, run = viewer
    for path, problem in {
        "rollouts?sort=size": "sort should be one of",
        "rollouts?page=nan": "page should be a number",
        "overview?run=b": "run should be one of a",
        "compare": "name them all",
        "tokens?id=failed": "no tokens",
    }.items():
        reply = await http.get(f"api/{path}")
        assert (reply.status, problem in (await reply.json())["error"]) == (400, True)
    for label in ([], LABEL | {"grade": "fine"}, LABEL | {"trace_id": "judge"}, LABEL | {"note": "x" * 10_001}):
        assert (await http.post("api/label", json=label, headers={"Origin": origin})).status == 400
    assert read_labels(run.folder) == {}
    assert (await http.get("static/..%2Fserver.py")).status == 404


@pytest.mark.heavy
async def test_a_port_that_is_taken_is_refused_only_if_it_was_asked_for(viewer, monkeypatch):
    _, origin, run = viewer
    port = int(origin.rpartition(":")[2])
    with pytest.raises(ConfigError, match=f"port {port} .*another --port"):
        async with viewing([run], port):
            pass
    monkeypatch.setattr("rollout_farm.view.server._USUAL_PORT", port)
    async with viewing([run]) as url:
        assert url.startswith("http://127.0.0.1:")
        assert not url.startswith(f"{origin}/")
