"""What people write: configs, overrides and task files. Each is usable, or refused with a ConfigError."""

import io
import json
import pickle
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rollout_farm.config.config import Config
from rollout_farm.config.source import read_source
from rollout_farm.errors import ConfigError
from rollout_farm.judges.rubric import Rubric
from rollout_farm.runtimes.docker.compose import read_compose
from rollout_farm.tasksets.harbor.sources import Origin, registry_entries
from rollout_farm.tasksets.source import iter_tasks, load_taskset
from rollout_farm.tasksets.task import Task
from tests.fuzz.damage import HUGE, ODD, TEXTS, as_json, as_toml, documents, fuzz, nested, no_hang, spliced

CONFIG = {
    "model": {"name": "m", "engine": "vllm", "base_url": ["http://127.0.0.1:1"], "template_args": {"a": 1}},
    "models": {"big": {"name": "b", "chat_template": "t.jinja", "timeout": 5}},
    "sampling": {"temperature": 0.5, "max_tokens": 8},
    "tasksets": [
        {"id": "table", "path": "rows.csv", "encoding": "utf-8", "reward": "number", "limit": 2},
        {"id": "harbor", "path": "tasks", "include": ["a"]},
    ],
    "harnesses": [{"id": "bash"}],
    "judges": [{"id": "rubric", "questions": ["Good?", {"text": "Bad?", "weight": -1}], "models": ["big"]}],
    "run": {"output": "out", "group_size": 2},
}
ROW = {"id": 1, "prompt": [{"role": "user", "content": [{"type": "text", "text": "2+2?"}]}], "answer": 4, "more": 1}
CSV = b'sep=;\nid;prompt;answer\n1;"a ""b""\nc";1.234,5\n2;d;="007"\n'
SWE_ROW = {
    "instance_id": "a",
    "problem_statement": "Fix it.",
    "base_commit": "abcdef1",
    "image": "a",
    "repo": "b",
    "FAIL_TO_PASS": '["a.py::b"]',
    "PASS_TO_PASS": ["a.py::c"],
    "patch": "",
    "workdir": "/a",
}
MANIFEST = {
    "task": {"name": "a", "more": 1},
    "metadata": {"tags": ["a"]},
    "agent": {"timeout_sec": 5, "user": 0, "network_mode": "allowlist", "allowed_hosts": ["*.example.com"]},
    "verifier": {"env": {"A": "${B:-c}"}, "collect": [{"command": "a"}]},
    "environment": {
        "docker_image": "a",
        "memory": "2G",
        "cpus": 1,
        "workdir": "/a",
        "healthcheck": {"command": "a"},
        "mcp_servers": [{"name": "a", "transport": "stdio", "command": "a"}],
    },
    "artifacts": ["/a", {"source": "/b", "destination": "c"}],
    "steps": [{"name": "one", "min_reward": {"reward": 1}}],
}
COMPOSE = {
    "services": {
        "main": {"build": {"context": ".", "args": ["A=1"]}, "depends_on": ["db"], "command": "a 'b'", "user": 0},
        "db": {
            "image": "${A:-a}",
            "environment": {"A": True},
            "volumes": ["a:/a:ro"],
            "shm_size": "1g",
            "entrypoint": ["a"],
            "networks": ["default"],
            "deploy": {"resources": {"limits": {"memory": "1m"}}},
            "healthcheck": {"test": "a", "interval": "1m30s"},
        },
    },
    "volumes": {"a": {}},
}
REGISTRY = [{"name": "a", "version": "1.0", "tasks": [{"name": "b", "path": "b"}]}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for file in "task/steps/one/instruction.md", "task/tests/test.sh":
        (folder / file).parent.mkdir(parents=True)
        (folder / file).write_text("Go.")
    return folder


def config(file, overrides=()):
    resolved = Config.load(read_source(file, overrides)).resolved(file.parent)
    assert json.dumps(resolved, ensure_ascii=False).encode()


def tasks(id, **keys):
    def read(file):
        path = file.parent if id == "harbor" else file
        for task in iter_tasks(load_taskset({"id": id, "path": str(path), **keys}, file.parent, "tasksets.0"), 0):
            assert task.digest() and pickle.dumps(task)

    return read


def questions(file):
    task = Task(id="a", prompt="b", info={"own": file.read_text(errors="replace")})
    Rubric.parse({"id": "rubric", "questions_key": "own"}, file.parent).check(task)


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), compression="none")
    return file.getvalue()


# The file, its reader, a valid sample, and how that is written.
KINDS = {
    "config.toml": (config, CONFIG, as_toml),
    "config.json": (config, CONFIG, as_json),
    "rows.jsonl": (tasks("table", reward="number"), ROW, as_json),
    "rows.json": (tasks("table", reward="none"), {"data": [ROW, {"prompt": "a", "answer": [1]}]}, as_json),
    "rows.csv": (tasks("table", reward="number"), CSV, None),
    "rows.parquet": (tasks("table"), as_parquet([{"prompt": "a", "answer": "b"}]), None),
    "swe.jsonl": (tasks("swe"), SWE_ROW, as_json),
    "task/task.toml": (tasks("harbor"), MANIFEST, as_toml),
    "compose.yaml": (lambda file: read_compose(file, {}), COMPOSE, as_json),
    "registry.json": (lambda file: list(registry_entries("a", str(file), Origin(path="."))), REGISTRY, as_json),
    "questions.json": (questions, ["Good?", {"text": "Bad?", "weight": -1}], as_json),
}


@contextmanager
def usable_or_refused():
    try:
        with no_hang():
            yield
    except ConfigError as error:
        assert str(error)


def read(folder, name, raw):
    (folder / name).write_bytes(raw)
    KINDS[name][0](folder / name)


@pytest.mark.parametrize("name", KINDS)
def test_the_samples_are_valid(folder, name):
    _, sample, write = KINDS[name]
    read(folder, name, write(sample) if write else sample)


@pytest.mark.heavy
@pytest.mark.parametrize("name", KINDS)
@fuzz
@given(data=st.data())
def test_a_damaged_file_is_usable_or_refused(folder, name, data):
    _, sample, write = KINDS[name]
    raw = data.draw(documents(sample, write) if write else spliced(sample))
    assume(name != "compose.yaml" or b"[" * 200 not in raw)  # PyYAML takes about a second to give up on those.
    with usable_or_refused():
        read(folder, name, raw)


@fuzz
@given(
    st.sampled_from(["run.output", "tasksets[0].limit", "tasksets.name", "model.template_args.a"]).flatmap(
        lambda key: st.just(key) | spliced(key, [*TEXTS, *".[]0=", ".a" * 3000])
    ),
    st.sampled_from([*TEXTS, *(as_json(odd).decode() for odd in ODD), "1979-05-27", "1\nb = 2"]),
)
def test_an_override_is_usable_or_refused(folder, key, value):
    (file := folder / "overridden.toml").write_bytes(as_toml(CONFIG))
    with usable_or_refused():
        config(file, [f"{key}={value}"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        (f"run.seed={HUGE}", "cannot set 'run.seed'.*digits"),
        (f"tasksets.{HUGE}.limit=1", "cannot set 'tasksets.*digits"),
        (f"run.seed={nested(5000)}", "cannot set 'run.seed'.*recursion"),
        (f"model.template_args{'.b' * 300}=1", "nested more than 100 deep"),
        ("run.output=\udcff", "half of a character"),
        (f"model.name={'x' * 5000}", "name too long"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_an_override_that_cannot_be_used_is_refused_with_the_reason(folder, override, words):
    (file := folder / "overridden.toml").write_bytes(as_toml(CONFIG))
    with pytest.raises(ConfigError, match=words):
        config(file, [override])


ALIASES = "x-0: &a0 [1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("config.json", '{"run": {"output": "\\ud83d"}}', "half of a character"),
        ("rows.jsonl", f'{{"prompt": "a", "answer": 1, "more": {nested(400)}}}', "line 1: it is nested"),
        ("swe.jsonl", json.dumps(SWE_ROW | {"FAIL_TO_PASS": "[" * 5000}), "must be a list of test ids"),
        ("task/task.toml", f"version = {HUGE}", "task.toml: .*digits"),
        ("task/task.toml", f"version = {nested(5000)}", "task.toml: .*recursion"),
        ("task/task.toml", f"environment.memory = '{'9' * 400}G'", "task.toml: .*infinity"),
        ("task/task.toml", 'steps = [{name = "\\u0000"}]', "steps.0.name: .*NUL"),
        ("compose.yaml", ALIASES, "over 1,000,000 values"),
        ("compose.yaml", "version: 2024-13-45", "month must be"),
        ("compose.yaml", "services: {main: {command: 1}}", "services.main.command"),
        ("compose.yaml", "services: {main: {depends_on: [[]]}}", "not a service"),
        ("compose.yaml", 'services: {main: {build: "\\0"}}', "null byte"),
        ("registry.json", "[" * 5000, "not a list of datasets"),
        ("questions.json", "[" * 5000, "should hold a list of questions"),
    ],
    ids=lambda text: text[:24],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_reason(folder, name, text, words):
    with no_hang(), pytest.raises(ConfigError, match=words):
        read(folder, name, text.encode())
