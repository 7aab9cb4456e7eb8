"""The example task in real Chromium. The scripted model knows where things are only from each screenshot's pixels."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from rollout_farm.errors import ConfigError
from rollout_farm.harnesses.browser import Browser
from rollout_farm.harnesses.react import SUMMARISE
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.runtimes.subprocess import Subprocess
from tests.conversations import call, causes, in_turn
from tests.fixtures.sandboxes import TINY_IMAGE, load
from tests.runtimes.sandboxing import children

pytestmark = pytest.mark.heavy

SHOP = Path(__file__).parents[3] / "examples/browser/shop.py"
COLOURS = {"red": "#e02020", "green": "#20a040", "blue": "#2050e0", "yellow": "#f0d010", "purple": "#9020c0"}
FIELD, BUTTON = "#fff8dc", "#203040"


def act(action, **arguments):
    return call("browser", action=action, **arguments)


def click_on(colour, prompt):
    """A click in the middle of `colour` in the newest screenshot, or None if it does not show."""
    png = base64.b64decode(prompt.request.content_parts[-1].url.partition(",")[2])
    rows, columns = np.nonzero(
        (np.asarray(Image.open(io.BytesIO(png)).convert("RGB")) == ImageColor.getrgb(colour)).all(2)
    )
    return act("click", x=int(columns.mean()), y=int(rows.mean())) if len(rows) > 500 else None


def shopper(errs_for=None):
    def script(prompt):
        colour, customer = re.search(r"Order (\w+) paint in the name of (\w+)", prompt.text).groups()
        if customer == errs_for:
            colour = next(other for other in COLOURS if other != colour)
        if '"type", "text"' not in prompt.text:
            return click_on(COLOURS[colour], prompt) + click_on(FIELD, prompt) + act("type", text=customer)
        if click_on(FIELD, prompt):
            return act("scroll", dy=2000)
        return click_on(BUTTON, prompt) or "Ordered."

    return script


@pytest.fixture
def play(rig, chromium):
    async def play(script, taskset=None, harness=None, **sections):
        tasksets = [{"id": f"{SHOP}:Shop", "count": 1, **(taskset or {})}]
        harnesses = [{"id": "browser", "width": 640, "height": 400, **(harness or {})}]
        play.farm = await rig(script, tasksets=tasksets, harnesses=harnesses, **sections)
        return await play.farm.play()

    return play


async def test_right_clicks_score_above_wrong_ones_in_one_branch_of_exact_tokens(play):
    played = await play(shopper(errs_for="Dana"), {"count": 2}, runtime={})
    ends = [("Dana" in trace.conversation[1].text, outcome.reward, trace.last_reply) for outcome, trace in played]
    assert ends == [(True, 0, "Ordered."), (False, 1, "Ordered.")]
    samples = play.farm.run.samples().to_pylist()
    assert [len(sample["image_order"]) for sample in samples] == [trace.num_turns for _, trace in played] == [4, 4]
    assert {Image.open(io.BytesIO(png)).size for sample in samples for png in sample["images"]} == {(640, 400)}
    assert play.farm.audit().problems == []
    assert children("chromium", recursive=True) == []


@pytest.mark.parametrize("runtime", ["bubblewrap", "docker"])
async def test_it_works_in_an_image_with_no_python_and_no_network(play, runtime, browser_root, request):
    if runtime == "docker":
        section = {"image": load(request.getfixturevalue("docker_host"), "browser:latest", browser_root.name)}
    else:
        request.getfixturevalue("bubblewrap_runtime")
        section = {"image": f"dir:{browser_root}", "limits": "ignore"}
    [(outcome, trace)] = await play(shopper(), runtime={"id": runtime, **section})
    assert (outcome.error, outcome.reward, len(trace.leaves)) == (None, 1, 1)


async def test_mistakes_go_back_to_the_model_tools_are_passed_on_and_a_screenshot_is_stored_once(play, tmp_path):
    (tmp_path / "helped.py").write_text(
        f"{SHOP.read_text().replace('__file__', repr(str(SHOP)))}\n"
        "    @rf.tool\n"
        "    def price(self, colour: str) -> str:\n"
        '        """What a tin costs."""\n'
        '        return f"{colour}: 3"\n'
    )
    mistakes = [
        act("click", x=640, y=0),
        act("click", x=1),
        act("fly"),
        act("press", key="Hyper+a"),
        act("goto", url=(tmp_path / "helped.py").as_uri()),
        act("goto", url="javascript:document.write('a')"),
        act("wait", seconds=1e9),
        act("back"),
        call("click"),
    ]
    script = in_turn("".join(mistakes), call("price", colour="red"), act("wait", seconds=0), "I give up.")
    [(outcome, trace)] = await play(script, {"id": "helped.py:Shop"})
    *errors, price, waited = [message.text for message in trace.conversation if message.role == "tool"]
    assert [text.split(":")[0] for text in errors] == ["Error"] * len(mistakes)
    assert "640 by 400" in errors[0] and "`y`" in errors[1]
    assert (price, waited, outcome.reward, outcome.stop) == ("red: 3", "Done.", 0, "done")
    [sample] = play.farm.run.samples().to_pylist()
    assert sum(len(message.images) for message in trace.conversation) == 3
    assert (sample["image_order"], len(sample["images"])) == ([0, 0, 0], 1)
    assert len(play.farm.run.traces()["images"][0]) == 1


async def test_a_full_context_is_summarised_and_goes_on_from_a_new_screenshot(play):
    def script(prompt):
        if SUMMARISE in prompt.text:
            return "I waited."
        return "Done." if "I waited." in prompt.text else "So. " * 100 + act("wait", seconds=0)

    [(outcome, trace)] = await play(script, harness={"compact_at": 0.01}, model={"context_window": 10_000})
    assert (outcome.stop, causes(trace)) == ("done", ["compaction"])
    assert [len(message.images) for message in trace.conversation] == [0, 0, 0, 1, 0]
    assert play.farm.audit().problems == []


async def test_a_browser_that_dies_is_a_failure_and_not_a_reward(play):
    def script(prompt):
        children(" --gaia-url=", recursive=True)[0].kill()  # Parents come first.
        return act("wait", seconds=0)

    [(outcome, _)] = await play(script)
    assert (outcome.status, outcome.reward, outcome.component, outcome.retry) == ("failed", None, "harness", True)
    assert "Chromium exited" in outcome.error


async def test_a_missing_chromium_is_said_before_the_run(bubblewrap_runtime):
    with pytest.raises(ConfigError, match="apt-get install chromium"):
        Browser(executable="no-such-browser").check(Subprocess(), False)
    spec = bubblewrap_runtime.resolve(SandboxSpec(image=TINY_IMAGE))
    async with bubblewrap_runtime.open(spec, Owner("run", "worker")) as sandbox:
        with pytest.raises(ConfigError, match="apt-get install chromium"):
            await Browser().probe(sandbox)


@pytest.mark.parametrize(("user", "unsandboxed"), [("root", True), ("nobody", False)])
async def test_chromium_keeps_its_own_sandbox_unless_it_runs_as_root(bubblewrap_runtime, user, unsandboxed):
    spec = bubblewrap_runtime.resolve(SandboxSpec(image=TINY_IMAGE, user=user, workdir="/tmp"))
    async with bubblewrap_runtime.open(spec, Owner("run", "worker")) as sandbox:
        await sandbox.write_file("/tmp/tattler", '#!/bin/sh\necho "$@" >/tmp/flags; echo Broken.', mode=0o755)
        with pytest.raises(ConfigError, match=r"Chromium exited\. Broken\."):
            await Browser(executable="/tmp/tattler").probe(sandbox)
        assert (b"--no-sandbox" in await sandbox.read_file("/tmp/flags")) == unsandboxed
