import json
import shutil

import pytest
from msgspec.structs import replace

from rollout_farm.errors import ConfigError
from rollout_farm.farm.report.summary import Tally
from rollout_farm.store.events import GroupsDropped
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import write_manifest, write_summary
from rollout_farm.view.compare.page import compare_page
from rollout_farm.view.detail import detail
from rollout_farm.view.index import Index
from rollout_farm.view.listing import listing
from rollout_farm.view.overview import overview
from rollout_farm.view.queue import Queue
from rollout_farm.view.search import Search
from rollout_farm.view.standing import standing
from rollout_farm.view.tokens import tokens
from tests.view.runs import MARKUP, Writer, hostile_run, rollout


def page(index, **query):
    return listing(index, Search(index.run.folder), query)


def found(index, **query):
    return [row["rollout_id"] for row in page(index, **query)["rows"]]


@pytest.fixture
def mixed(tmp_path):
    """Two groups whose members arrive in turn. 9-1 fails once, and 10-1 for good."""
    writer = Writer(tmp_path, config={"run": {"group_size": 2}})
    judge = rollout(10, 0, 0.0, agent="judge", lead=False, trainable=False)
    writer.commit([rollout(10, 0, 0.25, "A Needle"), judge, rollout(9, 0, 0.0), rollout(9, 1, None)])
    writer.commit([rollout(10, 1, None)], note={"dropped": {"g10-0": "stale"}})
    writer.commit([rollout(9, 1, 1.0, attempt=2)], step=True)
    return writer


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, ["10-0", "10-1", "9-0", "9-1"]),
        ({"flat": "1"}, ["10-0", "9-0", "10-1", "9-1"]),
        ({"sort": "reward", "order": "down"}, ["9-1", "9-0", "10-0", "10-1"]),
        ({"sort": "reward", "flat": "1"}, ["9-0", "10-0", "9-1", "10-1"]),
        ({"sort": "task_id"}, ["9-0", "9-1", "10-0", "10-1"]),
        ({"status": "failed"}, ["10-1"]),
        ({"component": "sandbox", "attempts": "all"}, ["10-1", "9-1"]),
        ({"min": "0.1", "max": "0.5"}, ["10-0"]),
        ({"step": "0"}, ["9-0", "9-1"]),
        ({"agent": "judge"}, ["10-0"]),
        ({"q": "a needle"}, ["10-0"]),
        ({"q": "is gone"}, ["10-1"]),
        ({"q": ".*"}, []),
        ({"q": "needle", "role": "assistant"}, ["10-0"]),
        ({"q": "needle", "role": "user"}, []),
        ({"sort": "reward", "order": "down", "max": "0.5"}, ["9-0", "10-0"]),
        ({"taskset": "another"}, []),
    ],
)
def test_rollouts_are_filtered_sorted_and_searched(mixed, query, expected):
    assert found(mixed.index(), **query) == expected


@pytest.mark.parametrize("text", ["città", "C:\\data\\", 'say "a/b"', "🙂 (x)", "<a\tb>"])
def test_a_text_is_found_however_often_json_has_escaped_it(tmp_path, text):
    spellings = [text, json.dumps(text), json.dumps(json.dumps(text.upper())), json.dumps(text).replace("<", "\\u003c")]
    (writer := Writer(tmp_path)).commit([rollout(1, at, 1.0, said) for at, said in enumerate([*spellings, text[1:]])])
    rows = page(writer.index(), q=text)["rows"]
    assert ["".join(row["snippet"][part] for part in ("before", "found", "after")) for row in rows] == spellings


def test_pages_hold_every_rollout_once_and_split_no_group(tmp_path):
    writer = Writer(tmp_path)
    writer.commit([rollout(task, member, task % 3) for member in range(7) for task in range(20)])
    pages = [found(writer.index(), page=str(number), sort="reward") for number in (1, 2, 3)]
    assert len({name for each in pages for name in each}) == 140
    assert [len(each) for each in pages] == [56, 49, 35]
    assert page(writer.index(), page="99")["page"] == 3


def test_a_search_goes_on_where_its_time_ran_out(mixed, monkeypatch):
    monkeypatch.setattr("rollout_farm.view.reading._SECONDS", -1)
    index = mixed.index()
    search = Search(index.run.folder)
    answers = [listing(index, search, {"q": "hello"}) for _ in range(2)]
    assert [(each["searched"], each["total"]) for each in answers] == [(0.5, 1), (1.0, 2)]


def test_the_queue_reads_each_file_once_and_forgets_an_attempt_that_was_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout_farm.view.reading._SECONDS", -1)
    writer = Writer(tmp_path)
    for task in (1, 2):
        writer.commit([rollout(task, 0, 1.0, flagged=True)])
    queue = Queue(index := writer.index())

    def asked():
        answer = queue.page({})
        return answer["searched"], [row["identity"].trace_id for row in answer["rows"]]

    assert [asked(), asked()] == [(0.5, ["1-0.1.main"]), (1.0, ["1-0.1.main", "2-0.1.main"])]
    shutil.rmtree(tmp_path / "scores")
    writer.commit([rollout(1, 0, None, attempt=2)])
    index.advance()
    assert asked() == (1.0, ["2-0.1.main"])


def test_a_run_is_listed_searched_queued_and_opened_wherever_it_lies(run_folder):
    writer = Writer(run_folder.uri)
    for task in range(10):
        writer.commit([rollout(task, 0, 1.0, f"Said {task}.", flagged=task == 9)])
    search, queue = Search(run_folder), Queue(index := writer.index())
    for ask in (lambda: listing(index, search, {"q": "said 9"}), lambda: queue.page({})):
        assert [ask() for _ in range(10)][-1]["total"] == 1
    assert detail(index, "9-0.1.main")["trace"]["messages"][1]["content"][0].text == "Said 9."


async def test_a_live_run_is_told_from_one_whose_driver_was_killed(tmp_path, monkeypatch):
    writer = Writer(tmp_path)
    write_summary(writer.folder, {"state": "running"})
    index = writer.index()
    async with Lease(writer.folder, beat_seconds=0.01):
        monkeypatch.setattr("rollout_farm.view.driver_status._WATCH_SECONDS", 60)
        index.driver.watch()
        last_beat = writer.folder.get("lease/000000.json")
    writer.folder.put("lease/000000.json", last_beat)
    monkeypatch.setattr("rollout_farm.view.driver_status._WATCH_SECONDS", -1)
    for silence, state in ((600, "running"), (-1, "dead")):
        monkeypatch.setattr("rollout_farm.view.driver_status.SILENCE_SECONDS", silence)
        index.driver.watch()
        assert index.driver.shown["state"] == state


def test_the_overview_agrees_with_the_summary_and_counts_each_token_once(mixed):
    index, tally = mixed.index(), Tally(1.0, 2)
    for task in ("9", "10"):
        tally.add([each for each in index.run.outcomes() if each.lead and each.identity.task_id == task])
    shown = overview(index)
    for key in ("scored", "failed", "mean_reward", "interval", "pass_at_k"):
        assert shown["results"][0][key] == pytest.approx(tally.as_dict()[key])
    assert shown["failures"] == [{"component": "sandbox", "attempts": 2, "final": 1, "error": "sandbox: it is gone"}]
    assert shown["steps"] == [{"step": 0, "mean_reward": 1.0, "samples": 1, "zero_advantage_tokens": {"sums": 2}}]
    assert shown["seconds"] == {"total": 6.0, "agent": 4.5}
    assert {row["name"]: row["output"] for row in shown["agents"]} == {"main": 6, "judge": 2}


def test_held_out_tasks_are_scored_by_version(tmp_path):
    writer = Writer(tmp_path, config={"held_out": [{"id": "sums", "name": None}]})
    outcome, trace = rollout(1, 1, 1.0)
    writer.commit([rollout(1, 0, 0.0), (replace(outcome, identity=replace(outcome.identity, group_id="g1-5")), trace)])
    assert [(row["version"], row["mean_reward"]) for row in overview(writer.index())["results"]] == [(0, 0), (5, 1)]
    writer.journal.append(events=[GroupsDropped({"g1-5": "rolled_back"})])
    assert [row["version"] for row in overview(writer.index())["results"]] == [0]


def test_a_run_without_results_has_empty_pages(tmp_path):
    index = Writer(tmp_path).index()
    assert (overview(index)["attempts"], page(index, q="a", label="bad", step="1")["rows"]) == (0, [])
    assert compare_page({"a": index, "b": index}, {})["results"] == []
    assert Queue(index).page({})["rows"] == []


def test_a_damaged_file_is_named_and_read_again_once_it_is_restored(mixed, tmp_path):
    whole = (file := tmp_path / "scores/2.arrow").read_bytes()
    file.write_bytes(b"torn")
    index = mixed.index()
    assert "scores/2.arrow is damaged" in index.fault
    assert len(index.snapshot) == 4
    file.write_bytes(whole)
    while index.advance():
        pass
    assert (index.fault, len(index.snapshot), index.caught_up) == (None, 6, True)


def test_a_long_run_is_shown_before_all_of_it_is_read(mixed, monkeypatch):
    monkeypatch.setattr("rollout_farm.view.index._FIRST_FILES", 1)
    index = Index(mixed.index().run)
    assert index.advance()
    assert (found(index), index.caught_up) == (["10-0", "9-0", "9-1"], False)


def test_a_trace_comes_with_its_other_attempts_and_its_group(mixed):
    shown = standing(mixed.index(), "9-1.2.main", {})
    assert [row["status"] for row in shown["rollout"]] == ["failed", "scored"]
    assert [row["reward"] for row in shown["group"]] == [0.0, 1.0]
    with pytest.raises(ConfigError, match="no trace 'other'"):
        detail(mixed.index(), "other")


async def test_the_token_view_shows_what_the_shard_holds(rig):
    run = await rig(tasksets=[{"id": "arithmetic", "limit": 1}], harnesses=[{"id": "chat"}], script=lambda _: "é 4")
    await run.play()
    index, sample = Index(run.run), run.run.samples().to_pylist()[0]
    index.advance()
    shown = tokens(index, {"id": sample["trace_id"]})
    for column in ("token_ids", "loss_mask", "logprobs", "spans"):
        assert shown[column] == sample[column]
    trained = [text for text, loss in zip(shown["texts"], shown["loss_mask"], strict=True) if loss]
    assert "".join(trained) == "é 4<|im_end|>"


def test_pages_of_tokens_join_up_and_another_tokenizer_is_not_used(tmp_path, model_folder, monkeypatch):
    writer = hostile_run(tmp_path, model_folder)
    index, query = writer.index(), {"id": "first", "branch": "1"}
    whole = tokens(index, query)["texts"]
    assert f"{MARKUP} é" in "".join(whole)
    monkeypatch.setattr("rollout_farm.view.tokens._PAGE_TOKENS", len(whole) - 1)
    assert [text for number in "12" for text in tokens(index, query | {"page": number})["texts"]] == whole
    write_manifest(writer.folder, index.manifest | {"fingerprint": {"tokenizer": "another"}})
    assert tokens(writer.index(), query)["texts"] is None


def test_a_long_log_comes_whole_with_its_own_trace(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout_farm.store.scores._BATCH_BYTES", 1)
    writer = Writer(tmp_path)
    writer.commit([rollout(1, member, 1.0, logs={"tests": str(member) * 8_000_000}) for member in range(2)])
    index = writer.index()
    assert found(index) == ["1-0", "1-1"]
    assert detail(index, "1-1.1.main")["outcome"].logs == {"tests": "1" * 8_000_000}
