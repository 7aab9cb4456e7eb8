import json
import random
import string

import pytest

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.forge.traces.duplicates import NearDuplicates
from rollout_farm.forge.traces.redaction import MARK, Redactor
from rollout_farm.forge.traces.traffic import requests_in
from rollout_farm.trace.calls import Call, SamplingParams
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Trace

# Put together here, so that no scanner takes this file for a leak.
KEY = "sk-" + "proj-Zx81Qw7Lm3Vb9Tn2Ks5D"
PASSWORD = "plum4Tuesday"
REPORT = "Summarise the quarterly report of the northern warehouse, and list the three largest risks for the board."


def user(text):
    return {"role": "user", "content": text}


async def test_distinct_requests_become_tasks_and_no_secret_is_written(forge, capture, rig):
    system = {"role": "system", "content": f"You work for ACME-7731. The database has password={PASSWORD}"}
    async with capture(lambda prompt: f"Done, with {KEY}." if KEY in prompt.text else "Done.") as chat:
        reply = await chat("a", [system, user(REPORT)])
        await chat("a", [system, user(REPORT), reply, user("Shorter, please.")])
        await chat("a", [user("Find the warehouse's address.")], kind="subagent")
        await chat("a", [user("Write a title for this session.")], kind="side")
        await chat("b", [user(f"<system-reminder>It is Monday.</system-reminder>\n{REPORT.upper()}  ")])
        await chat("c", [user(REPORT.replace("three", "four"))])
        await chat(f"d-{KEY}", [user(f"Why is {KEY} refused?")])
        await chat("e", [user(f"Why is {KEY[:-3]}abc refused?")])
        await chat("f", [user(f"Log in with {PASSWORD}.")])
        await chat("g", [user(KEY)])
        await chat("h", [user("cat"), {"role": "assistant", "content": "chat"}, user("dog")])
    report = await forge("traces", {"path": "traffic", "redact": [r"ACME-\d+"]}, budget={"calls": 1})

    rows = forge.rows("tasks.jsonl")
    assert [(row["prompt"], row["origin"], row["seen"]) for row in rows] == [
        (REPORT, "user", 3),
        ("Find the warehouse's address.", "subagent", 1),
        (f"Why is {MARK} refused?", "user", 2),
        (f"Log in with {MARK}.", "user", 1),
        ([user("cat"), {"role": "assistant", "content": "chat"}, user("dog")], "user", 1),
    ]
    assert rows[0]["system_prompt"] == f"You work for {MARK}. The database has password={MARK}"
    assert rows[2]["reply"] == f"Done, with {MARK}."
    assert report["dropped"] == {"duplicate": 2, "near_duplicate": 1, "follow_up": 1, "only_a_secret": 1}
    written = (
        b"".join(path.read_bytes() for path in forge.output.rglob("*") if path.is_file()) + str(forge.said).encode()
    )
    assert not [secret for secret in (KEY[:-3], PASSWORD, "ACME-7731") if secret.encode() in written]
    assert (report["state"], report["spent"]["calls"]) == ("finished", 0)

    played = await (await rig(lambda prompt: "Fine.", tasksets=report["tasksets"])).play()
    assert [outcome.status for outcome, _ in played] == ["unscored"] * 5
    assert (await forge("traces", {"path": "traffic", "similarity": 1}))["kept"] == 6


@pytest.mark.heavy
async def test_traffic_without_a_task_says_why(forge, capture):
    with pytest.raises(ConfigError, match="is not a run"):
        await forge("traces", {"path": "traffic"})
    with pytest.raises(ConfigError, match="pattern 1 is not a regular expression"):
        await forge("traces", {"path": "traffic", "redact": ["("]})
    async with capture(lambda prompt: "Hello") as chat:
        await chat("a", [user("A title, please.")], kind="side")
    with pytest.raises(ConfigError, match="has no answered request"):
        await forge("traces", {"path": "traffic"})
    async with capture(lambda prompt: "Hello") as chat:
        await chat("a", [user(KEY)])
    with pytest.raises(RunError, match="1 only a secret"):
        await forge("traces", {"path": "traffic"})


def test_the_summary_that_follows_a_compaction_is_no_new_request():
    trace = Trace.of(Message.of("user", "So far, you have..."), Message.of("assistant", "I go on."))
    trace.calls, trace.nodes[1].call = [Call("chat", "main", SamplingParams(), 0, node=1)], 0
    assert [request.follows_up for request in requests_in(trace)] == [False]
    trace.nodes[0].cause = "compaction"
    assert [request.follows_up for request in requests_in(trace)] == [True]


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("use {} for it", "ghp_" + "a1B2" * 9),
        ("id {}.", "AKIA" + "ABCDEFGH23456789"),
        ("{}", "eyJhbGciOiJub25lIn0" + ".eyJzdWIiOiJhIn0.c2ln"),
        ("a {} b", "-----BEGIN RSA PRIVATE" + " KEY-----\nabc\ndef\n-----END RSA PRIVATE KEY-----"),
        ("cut short: {}", "-----BEGIN PRIVATE" + " KEY-----\nabc"),
        ("postgres://app:{}@db.example/shop", "p@ss:word"),
        ("-H 'Authorization: Bearer {}'", "abcdefghijklmnop"),
        ("Authorization: Basic {}", "dXNlcjpwYXNzd29yZA=="),
        ("Cookie: {}\nHost: a", "session=abc; other=def"),
        ("curl -s -u me:{} https://a.example", "letmein"),
        ("https://a.example/?key={}&q=1", "abcdefgh"),
        ("export DB_PASSWORD={}", "letmein"),
        ("AWS_SECRET_ACCESS_KEY = {}", "abc/def+ghi"),
        ('{{"apiKey": "{}", "n": 1}}', "two words"),
        ('"{{\\"token\\": \\"{}\\"}}"', "nested"),
        ("STRIPE_KEY={}", "abcdef12"),
        ("Server=db;Uid=app;Pwd={};", "letmein"),
        ("**Password:** {}", "letmein"),
        ("- **API key**: {}", "letmein"),
        ("<user>me</user><password>{}</password>", "let me in"),
        ("login --password {} --verbose", "letmein"),
        ("My password is {}, I think.", "hunter2"),
        ("it is {}", "q7Zr2LmX9vB4nK1sT8wYc3HdP6jF0gAe"),
    ],
)
def test_a_secret_is_redacted_and_what_stands_round_it_is_not(text, secret):
    assert Redactor().text(text.format(secret)) == text.format(MARK)


@pytest.mark.parametrize(
    "text",
    [
        "My password is wrong, and the token was refused.",
        "max_tokens=4096",
        "sorted(rows, sort_key=length)",
        "password = os.environ['X']; token = None; api_key=$KEY; if secret == other: pass",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b and 123e4567-e89b-12d3-a456-426614174000",
        "task-management-for-beginners and sk-learn-compatible-estimators",
        "AbstractSingletonProxyFactoryBean2Configuration",
        "https://a.example:8080/users/@me",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Redactor().text(text) == text


@pytest.mark.parametrize(
    ("text", "secret"),
    [("try {}.", "c2VjcmV0MQ=="), ("GET https://a.example/hook/{}/send", "hunter2024"), ("**{}**", "hunter2024")],
)
def test_a_secret_that_was_named_once_is_redacted_wherever_it_stands(text, secret):
    redactor = Redactor()
    redactor.learn(f"password: {secret}")
    assert redactor.text(text.format(secret)) == text.format(MARK)


def test_a_secret_that_a_model_repeats_in_part_or_in_another_case_is_redacted():
    redactor = Redactor()
    assert redactor.text(f"S{KEY[1:-1]}") == MARK
    redactor.learn(f"password={PASSWORD}AtNoon secret=development_key_1")
    assert redactor.text(f"{PASSWORD.upper()}At in development_mode") == f"{MARK} in development_mode"


def test_in_json_a_secret_is_known_by_its_key():
    value = {"user": {"password": 1234, "tokens": 9}, "notes": [f"see {KEY}"]}
    assert Redactor().value(value) == {"user": {"password": MARK, "tokens": 9}, "notes": [f"see {MARK}"]}
    assert json.loads(Redactor().text(json.dumps({"secret": "a b", "n": 1}))) == {"secret": MARK, "n": 1}


@pytest.mark.parametrize("alphabet", [string.ascii_lowercase + " ", "".join(map(chr, range(0x4E00, 0x4E80)))])
def test_every_edited_copy_is_found_among_many_texts_and_no_other_is(alphabet):
    draw, duplicates = random.Random(0), NearDuplicates(0.8)
    texts = ["".join(draw.choices(alphabet, k=200)) for _ in range(200)]
    assert not any(duplicates.match_or_add(str(n), text) for n, text in enumerate(texts))
    for n, text in enumerate(texts):
        assert duplicates.match_or_add("copy", f"{text[:90]}0123456{text[97:]}")[0] == str(n)
        assert duplicates.match_or_add(f"half-{n}", text[:100] + text[:99:-1]) is None
