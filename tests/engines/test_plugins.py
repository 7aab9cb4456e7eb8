"""An engine and a tool format of the user's own, as the manual writes them."""

import re
import sys
from pathlib import Path

import pytest

from rollout_farm import ConfigError, plugins
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.engines.replica import Replica
from rollout_farm.engines.settings import Model
from rollout_farm.farm.resume.fingerprint import code_of
from rollout_farm.proxy.answerers import renderer_for

DOCS = Path(__file__).parents[2] / "docs"
TASKS = '''
import rollout_farm as rf

class Doubling(rf.Taskset):
    def tasks(self):
        yield rf.Task(id="0", prompt="Double 21.")

    @rf.tool
    def double(self, number: int) -> int:
        """Doubles a number."""
        return 2 * number

    @rf.reward(isolated=False)
    def right(self, trace):
        return trace.last_reply == "It is 42"

def script(prompt):
    found = prompt.text.partition("<tool_response>")[2][:2]
    return f"It is {found}" if found else 'Let me see.\\nCALL double {"number": 21}'
'''


def write_example(page, name, folder):
    (code,) = re.findall(rf"```python\n(# {name}\n.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (folder / name).write_text(code)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the manual's examples as a package would, with the entry points "mine" and "call-lines"."""

    def forget():
        plugins.installed.cache_clear()
        plugins._entry_points.cache_clear()
        for name in "my_engine", "my_format":
            sys.modules.pop(name, None)

    def install():
        (info := tmp_path / "site-packages/mine-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(
            "[rollout_farm.engines]\nmine = my_engine:MyEngine\n"
            "[rollout_farm.tool_formats]\ncall-lines = my_format:CallLines\n"
        )
        write_example("engines.md", "my_engine.py", info.parent)
        write_example("tokens.md", "my_format.py", info.parent)
        monkeypatch.syspath_prepend(info.parent)
        forget()

    yield install
    forget()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("engine", "tool_format"), [("my_engine.py:MyEngine", "my_format.py:CallLines"), ("mine", "call-lines")]
)
async def test_a_rollout_runs_on_the_users_engine_and_tool_format(
    rig, tmp_path, model_folder, monkeypatch, install, engine, tool_format
):
    if engine == "mine":
        install()
    else:
        write_example("engines.md", "my_engine.py", tmp_path)
        write_example("tokens.md", "my_format.py", tmp_path)
    (tmp_path / "tasks.py").write_text(TASKS)
    (server := tmp_path / "my-server").write_text(
        f'#!/bin/sh\nexec {sys.executable} -m rollout_farm.testing.engine serve "$@"'
    )
    server.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    model = {"name": str(model_folder), "engine": engine, "tool_format": tool_format}
    started = Model.parse(model | {"args": ["--script", f"{tmp_path}/tasks.py:script"]}, tmp_path)
    started.plugin.check_installed()
    async with Replica(started) as replica:
        await replica.ready()
        run = await rig(model=model | {"base_url": replica.url}, tasksets=[{"id": "tasks.py:Doubling"}])
        [(outcome, trace)] = await run.play()

    [call] = [call for message in trace.messages for call in message.tool_calls]
    assert (outcome.reward, outcome.trainable, call.name, call.arguments) == (1, True, "double", '{"number": 21}')
    assert run.audit().problems == []
    assert model.items() <= started.model_dump().items()
    assert renderer_for(started).fingerprint["tool_format"] == tool_format


def test_probing_finds_an_installed_format(tmp_path, model_folder, install):
    install()
    (tmp_path / "lines.jinja").write_text(
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls %}{{ '\\nCALL ' ~ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
        "<|im_end|>{% endfor %}{{ '<|im_start|>assistant: ' if add_generation_prompt }}"
    )
    model = Model.parse({"name": str(model_folder), "chat_template": "lines.jinja"}, tmp_path)
    assert renderer_for(model).fingerprint["tool_format"] == "call-lines"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"engine": "vlm"}, r"model: engine: 'vlm' is not among the installed engines \(endpoint, local, vllm\)"),
        ({"engine": "my_engine.py:shutil"}, "is not a complete subclass of rollout_farm.Engine"),
        ({"tool_format": "rollout_farm:ToolFormat"}, "rollout_farm.ToolFormat: it lacks read, write$"),
        ({"engine": "my_engine.py:MyEngine", "max_batch": 2}, "'max_batch' does not apply to the 'my_engine.py"),
        ({"engine": "vllm", "base_url": "http://127.0.0.1:1", "replicas": 2}, "'replicas' is for replicas that"),
        ({"tool_format": "yaml"}, r"'yaml' is not among the installed tool_formats \(.*glm, granite, .*hermes"),
        ({"tool_format": "my_engine.py:MyEngine"}, "tool_format: .* not a complete subclass of rollout_farm.ToolF"),
    ],
)
def test_what_does_not_suit_a_plug_in_is_refused(tmp_path, values, message):
    write_example("engines.md", "my_engine.py", tmp_path)
    with pytest.raises(ConfigError, match=message):
        Model.parse({"name": "m"} | values, tmp_path, "model")


@pytest.mark.parametrize("name", ["my_format.py:CallLines", "my_format:CallLines"])
def test_a_resumed_run_can_tell_that_the_users_format_was_edited(tmp_path, name):
    write_example("tokens.md", "my_format.py", tmp_path)
    config = Config.load(Source({"model": {"name": "m", "tool_format": name}, "run": {"output": "out"}}, tmp_path))
    before = code_of(config, tmp_path)
    (file := tmp_path / "my_format.py").write_text(file.read_text().replace("CALL ", "RUN "))
    assert code_of(config, tmp_path)["tool formats"] != before["tool formats"]
