"""Bad input gets one line and exit status 2, before Ray or a model starts and before anything is written."""

import re
import socket
import sys

import pytest
import tomli_w

from rollout_farm.cli import main
from tests.cli.project import ODD


@pytest.fixture
def command(project, monkeypatch, capsys):
    def command(*arguments):
        (project.folder / "farm.toml").write_text(tomli_w.dumps(project.config))
        (project.folder / "rows.csv").write_text('prompt,answer\nA,1\n"B,2\n')
        (project.folder / "columns.csv").write_text("text,label\nA,1\n")
        (project.folder / "typo.py").write_text("import rollout_farm\nundefined_name\n")
        monkeypatch.chdir(project.folder)
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setattr(sys, "argv", ["rollout-farm", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        assert not project.output.exists()
        return exit.value.code, *capsys.readouterr()

    return command


def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{unused.getsockname()[1]}/v1"


@pytest.mark.parametrize("name", ["check", "generate"])
@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("run.grup_size=2", "did you mean 'group_size'"),
        ("shards.ranks=0", "shards.ranks"),
        ("held_out=[{id='arithmetic', weight=2}]", "takes no weight"),
        ("tasksets=[]", "no [[tasksets]]"),
        ("tasksets=[{id='table', path='nowhere.csv'}]", "nowhere.csv"),
        ("tasksets=[{id='table', path='columns.csv'}]", "prompt"),
        ("tasksets=[{id='table', path='rows.csv'}]", "line 3"),
        ("tasksets.id=typo.py:X", "typo.py, line 2,"),
        ("run.output=farm.toml/inside", "is a file"),
        ("run.output=ftp://host/x", "cannot hold a run"),
        ("rewrites=[{on='tool_call', function='tasks.py:absent'}]", "defines no 'absent'"),
    ],
)
def test_a_mistake_is_one_line(command, name, override, cause):
    status, _, said = command(name, "farm.toml", override)
    assert (status, said.count("\n")) == (2, 1)
    assert cause in said


@pytest.mark.parametrize("engine", ["endpoint", "vllm"])
def test_an_unreachable_engine_is_named(command, project, engine):
    url = closed_port()
    project.config["model"] = {"name": project.config["model"]["name"], "engine": engine, "base_url": url}
    status, _, said = command("eval", "farm.toml")
    assert (status, said.count("\n")) == (2, 1)
    assert url.removesuffix("/v1") in said


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "absent.toml"], "cannot read the config absent.toml"),
        (["eval", "farm.toml", "tasksets.id=tasks.py:Endless"], "is endless; give it a limit"),
        (["eval", "farm.toml", "model.executable=no-such-vllm"], "no-such-vllm"),
        (
            [
                "eval",
                "farm.toml",
                "model={name='m', engine='endpoint', base_url='http://127.0.0.1:1', api_key_env='UNSET'}",
            ],
            "not set",
        ),
        (
            ["generate", "farm.toml", "model={name='m', engine='endpoint', base_url='http://127.0.0.1:1'}"],
            "needs tokens",
        ),
        (
            ["eval", "farm.toml", "harnesses=[{id='bash'}]", "runtime={id='docker', image='x', host='unix:///none'}"],
            "Docker",
        ),
        (["audit", "."], "is not a run"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(command, arguments, cause):
    status, _, said = command(*arguments)
    assert status == 2
    assert cause in said


def test_tools_that_the_template_would_drop_are_refused(command, project):
    (project.folder / "plain.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    status, _, said = command("check", "farm.toml", "model.chat_template=plain.jinja", "harnesses=[{id='bash'}]")
    assert status == 2
    assert "the harness 'bash' needs tools" in said


def test_check_lists_every_refused_task_with_its_cause(command, project):
    (project.folder / "odd.py").write_text(ODD)
    project.config = {"tasksets": [{"id": "odd.py:Odd"}], "harnesses": [{"id": "oracle"}], "run": {"output": "out"}}
    status, said, _ = command("check", "farm.toml")
    causes = dict(re.findall(r"^Odd +(\w+) +(.*)", said, re.M))
    assert (status, list(causes)) == (0, ["unread", "composed", "huge"])
    assert causes["unread"] == "its file is torn" and "compose" in causes["composed"]
    assert causes["huge"].startswith("it needs 9999 CPUs, and this machine has")
    assert "Odd: 2 tasks, and 3 refused" in said
    (project.folder / "only.csv").write_text("id\nhuge\nunread\n")
    status, _, said = command("check", "farm.toml", "tasksets.only=only.csv")
    assert status == 2
    assert "has no usable task" in said and "torn" in said and "9999 CPUs" in said


def test_check_says_what_a_good_config_holds(command):
    status, said, _ = command("check", "@", "farm.toml", "tasksets.limit=5")
    assert (status, said.splitlines()[0]) == (0, "Addition: 5 tasks")
