import pytest

from rollout_farm.proxy.hints import Hint, read_hint


def codex(request_kind, **more):
    return {"thread-id": "t1", "x-codex-turn-metadata": f'{{"turn_id":"1","request_kind":"{request_kind}"}}', **more}


SPAWNED = {"x-openai-subagent": "collab_spawn", "x-codex-parent-thread-id": "t0"}
CLASS, AGENT = "X-Claude-Code-Request-Class", "x-claude-code-agent-id"


@pytest.mark.parametrize(
    ("headers", "hint"),
    [
        ({}, Hint("main", "")),
        (codex("turn"), Hint("main", "")),
        (codex("compaction"), Hint("compaction", "")),
        (codex("prewarm"), Hint("side", "")),
        (codex("turn", **SPAWNED), Hint("subagent", "t1")),
        (codex("compaction", **SPAWNED), Hint("compaction", "t1")),
        ({"thread-id": "t1", "x-openai-subagent": "compact"}, Hint("compaction", "")),
        ({"thread-id": "t1", "x-openai-subagent": "guardian"}, Hint("side", "t1")),
        ({"x-codex-turn-metadata": "{not json"}, Hint("main", "")),
        ({"x-codex-turn-metadata": '{"request_kind": 3}'}, Hint("main", "")),
        ({CLASS: "main"}, Hint("main", "")),
        ({CLASS: "compaction"}, Hint("compaction", "")),
        ({CLASS: "auxiliary"}, Hint("side", "")),
        ({CLASS: "subagent", AGENT: "a1"}, Hint("subagent", "a1")),
        ({CLASS: "compaction", AGENT: "a1"}, Hint("compaction", "a1")),
        ({AGENT: "a1"}, Hint("subagent", "a1")),
        ({"X-Rollout-Farm-Call": "Side", CLASS: "main"}, Hint("side", "")),
        ({"x-rollout-farm-call": "subagent"}, Hint("subagent", "subagent")),
        ({"x-rollout-farm-call": "compaction", "x-rollout-farm-thread": "b"}, Hint("compaction", "b")),
        ({"x-rollout-farm-call": "other"}, Hint("main", "")),
    ],
)
def test_headers_give_the_kind_and_thread(headers, hint):
    assert read_hint(headers) == hint


@pytest.mark.parametrize(
    ("count", "retry"), [("0", False), ("1", True), ("10", True), ("-1", False), ("²", False), ("", False)]
)
def test_only_a_count_above_zero_is_a_retry(count, retry):
    assert read_hint({"X-Stainless-Retry-Count": count}).retry is retry


NAMES = [*codex("turn"), *SPAWNED, CLASS, AGENT, "x-rollout-farm-thread", "x-stainless-retry-count"]


@pytest.mark.parametrize("value", ["", "\udcff", "[" * 9000, "9" * 9000, "null"], ids=lambda value: ascii(value[:4]))
def test_odd_headers_still_give_a_hint_that_can_be_stored(value):
    for headers in [*({name: value} for name in NAMES), dict.fromkeys(NAMES, value)]:
        assert len(read_hint(headers).thread.encode()) <= 512
