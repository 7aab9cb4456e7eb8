import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.trainers.atropos import Posted, post_groups
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.waiting import waiting
from tests.needs import TOOLS, need
from tests.store.runs import one_turn
from tests.trainers.played import Farm

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    program = TOOLS / "atropos/bin/run-api"
    need(program.exists(), "an Atropos server: run .ci/install-trainers")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(command, cwd=tmp_path_factory.mktemp("atropos"), env={"WANDB_MODE": "disabled"})
    try:
        for _ in waiting("Atropos to start", 120, 0.1):
            assert server.poll() is None
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def trainer(url):
    """Registers, and gives a function that takes every batch that is ready."""
    with httpx.Client(base_url=url, timeout=60) as http:

        def take():
            return [group for batch in iter(lambda: http.get("/batch").json()["batch"], None) for group in batch]

        def register(batch_size, max_token_len=64, **more):
            names = dict.fromkeys(("wandb_group", "wandb_project", "checkpoint_dir"), "test")
            steps = {"save_checkpoint_interval": 1, "starting_step": 0, "num_steps": 9} | more
            http.post("/register", json={"batch_size": batch_size, "max_token_len": max_token_len, **names, **steps})
            assert take() == []
            return take

        yield register
        http.get("/reset_data")


def with_steps(folder, count):
    farm = Farm(folder, steps=count)
    for _ in range(count):
        farm.step()
    return Feed(folder.uri, None, timeout=1)


def steps_of(groups):
    return sorted(len(group["tokens"][0]) - 6 for group in groups)


def test_the_batch_route_hands_over_every_branch_in_groups_with_one_baseline(folder, url, trainer):
    take = trainer(batch_size=4)
    Farm(folder, ranks=2, group_size=4, steps=1).branching_step()
    assert post_groups(Feed(folder.uri, None), url) == Posted(groups=3)
    groups = take()
    assert [group["scores"] for group in groups] == [pytest.approx([1, 0, 0, 1 / 3])] * 3
    labels = [[[label for label in mask if label != -100] for mask in group["masks"]] for group in groups]
    assert sorted(labels) == [[[20, 21, 40], [], [], []], [[41], [], [], []], [[42], [20, 21], [20, 21, 22], []]]
    group = next(group for group in groups if group["tokens"][0][-1] == 42)
    assert group["tokens"][1] == [1, 10, 2, 1, 20, 21]
    assert group["masks"][1] == [-100, -100, -100, -100, 20, 21]
    assert group["inference_logprobs"][1] == [1, 1, 1, 1, -2.5, -2.625]
    assert group["generation_params"] == {"temperature": 0.5}


def test_posting_waits_for_the_trainer_and_a_restart_repeats_nothing(folder, url, trainer):
    take, feed = trainer(batch_size=2), with_steps(folder, 3)
    with pytest.raises(RunError, match="waiting for the trainer to take a batch"):
        post_groups(feed, url, queued_batches=2)
    assert steps_of(take()) == [0, 1]
    assert post_groups(feed, url, queued_batches=2).groups == 1
    assert steps_of(take()) == [2]
    assert post_groups(feed, url).groups == 0


def test_a_group_is_posted_again_only_if_it_surely_did_not_arrive(folder, url, trainer, monkeypatch):
    take, feed, send = trainer(batch_size=2), with_steps(folder, 2), httpx.HTTPTransport.handle_request
    faults = ["answer lost", "no connection"]

    def flaky(transport, request):
        fault = faults.pop(0) if faults and request.url.path == "/scored_data" else None
        if fault == "no connection":
            raise httpx.ConnectError(fault)
        response = send(transport, request)
        if fault:
            response.close()
            raise httpx.ReadError(fault)
        return response

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", flaky)
    with pytest.raises(RunError, match="cannot reach Atropos"):
        post_groups(feed, url)
    assert post_groups(feed, url).groups == 1
    assert steps_of(take()) == [0, 1]


@pytest.mark.parametrize(("overlong", "lost", "lengths"), [("truncate", 1, [5, 5]), ("drop", 2, [2, 5])])
def test_an_overlong_sequence_is_an_error_unless_the_trainer_chose(folder, url, trainer, overlong, lost, lengths):
    take, feed = trainer(batch_size=2, max_token_len=5), with_steps(folder, 1)
    with pytest.raises(ConfigError, match=r"has 6 tokens, which is over .* limit of 5"):
        post_groups(feed, url)
    assert post_groups(feed, url, overlong=overlong).left_out_tokens == lost
    (group,) = take()
    assert ([len(tokens) for tokens in group["tokens"]], group["scores"]) == (lengths, [1, 0])


def test_a_trainer_that_is_absent_or_could_never_get_a_batch_is_named(folder, url, trainer):
    feed = with_steps(folder, 1)
    with pytest.raises(RunError, match="waiting for a trainer to register"):
        post_groups(feed, url)
    trainer(batch_size=3)
    with pytest.raises(ConfigError, match=r"batch_size \(3\) is no multiple"):
        post_groups(feed, url)


def test_the_trainers_checkpoints_go_back_as_the_versions_of_the_steps_that_it_had(
    folder, url, trainer, tmp_path, monkeypatch
):
    monkeypatch.setattr("rollout_farm.trainers.atropos_weights._POLL_SECONDS", 0.02)
    take = trainer(batch_size=2, checkpoint_dir=str(tmp_path), save_checkpoint_interval=2, num_steps=4)
    farm = Farm(folder, groups_per_step=2, steps=2, held_out=[{"id": "arithmetic"}])
    for _ in range(2):
        farm.step(*[[(one_turn(), 1.0), (one_turn(), 0.0)]] * 2)
    with farm.answering(), ThreadPoolExecutor() as pool:
        posting, taken = pool.submit(post_groups, Feed(folder.uri, None, timeout=60), url), []
        next(True for _ in waiting("four batches", 60, 0.02) if taken.extend(take()) or len(taken) == 4)
        (tmp_path / "step_2").mkdir()
        next(True for _ in waiting("an offer", 60, 0.02) if farm.offers)
        (tmp_path / "final_model").mkdir()
        assert posting.result().groups == 4
    assert [(offer.version, offer.path) for offer in farm.offers] == [
        (1, str(tmp_path / "step_2")),
        (2, str(tmp_path / "final_model")),
    ]


def test_rare_checkpoints_and_an_earlier_trainers_are_refused(folder, url, trainer, tmp_path):
    trainer(batch_size=2, checkpoint_dir=str(tmp_path), save_checkpoint_interval=6)
    (tmp_path / "step_6").mkdir()
    with pytest.raises(
        ConfigError, match=r"step_6, which is an earlier trainer's; have it save after 5 groups at most"
    ):
        post_groups(with_steps(folder, 1), url)
