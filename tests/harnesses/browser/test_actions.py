"""Each action in one real Chromium, all of whose traffic goes to a proxy of ours that plays the site."""

import asyncio
import json
from types import SimpleNamespace

import pytest
import pytest_asyncio
from aiohttp import web

from rollout_farm.harnesses.browser import actions, window
from rollout_farm.harnesses.browser.chromium import running
from rollout_farm.harnesses.browser.devtools import BrowserDied
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.runtimes.subprocess import Subprocess

pytestmark = [pytest.mark.heavy, pytest.mark.asyncio(loop_scope="module")]

SITE = "http://site.test"
STYLE = "<style>body { margin: 0 } a, button, input, textarea { display: block; width: 200px; height: 100px }</style>"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser(chromium):
    seen = SimpleNamespace(page="", hosts=set())

    async def serve(request):
        seen.hosts.add(request.host)
        await asyncio.sleep(float(request.query.get("delay", 0)))
        text = STYLE + seen.page if request.path == "/" else f"At {request.path}"
        return web.Response(text=text, content_type="text/html", status=502 if request.method == "CONNECT" else 200)

    runner = web.ServerRunner(web.Server(serve, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    env = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{runner.addresses[0][1]}")
    async with (
        Subprocess().open(SandboxSpec(), Owner("run", "worker")) as sandbox,
        running(sandbox, [chromium], (), None, env) as (devtools, _),
    ):
        seen.window = window.Window(devtools, 400, 300)
        await seen.window.open()

        async def do(action, **arguments):
            return await actions.perform(seen.window, "", json.dumps({"action": action, **arguments}))

        async def show(page):
            seen.page = page
            assert await do("goto", url=f"{SITE}/") == "Done."

        async def value(expression):
            found = await seen.window.call("Runtime.evaluate", expression=expression, returnByValue=True)
            return found["result"].get("value")

        seen.do, seen.show, seen.value = do, show, value
        yield seen
    await runner.cleanup()


async def test_typing_and_keys_edit_a_field(browser):
    await browser.show("<textarea id=a></textarea><input id=b>")
    await browser.do("click", x="20", y=20.5, text=None)
    await browser.do("type", text="wrong")
    await browser.do("press", key="ctrl+A")
    await browser.do("type", text="Ab, é😀\n2x\tnext")
    for key in ("Shift+Tab", "Control+End", "Backspace", "+", "shift+a", "space"):
        assert await browser.do("press", key=key) == "Done."
    assert await browser.value("[a.value, b.value]") == ["Ab, é😀\n2+A ", "next"]


async def test_the_mouse_hovers_clicks_drags_and_scrolls(browser):
    await browser.show(
        "<input id=slider type=range value=0><div id=pad style='height: 2000px; width: 2000px'></div><script>log = [];"
        "for (const kind of ['mouseenter', 'dblclick', 'contextmenu']) pad.addEventListener(kind, () => log.push(kind))"
        "</script>"
    )
    await browser.do("drag", x=8, y=50, dx=250)
    await browser.do("move", x=50, y=200)
    await browser.do("click", x=50, y=200, count=2)
    await browser.do("click", x=50, y=200, button="right")
    await browser.do("scroll", dx=30, dy=500)
    assert await browser.value("[slider.value, scrollX, scrollY]") == ["100", 30, 500]
    assert await browser.value("log.slice(0, 3)") == ["mouseenter", "dblclick", "contextmenu"]


async def test_a_list_is_chosen_from_by_keys(browser):
    await browser.show("<select id=list style='padding: 30px'><option>one<option>two<option>three</select>")
    await browser.do("click", x=20, y=20)
    await browser.do("type", text="th\n")
    assert await browser.value("list.value") == "three"


async def test_an_action_waits_for_the_page_that_it_leads_to_and_back_returns(browser):
    await browser.show("<a href='/slow?delay=1'>On</a>")
    await browser.do("click", x=20, y=20)
    assert await browser.value("document.body.innerText") == "At /slow"
    await browser.do("back")
    assert await browser.window.url() == f"{SITE}/"


async def test_a_new_tab_is_followed_and_back_closes_it(browser):
    await browser.show("<a href=/other target=_blank>New</a>")
    assert await browser.do("click", x=20, y=20) == "Done. A new tab has opened."
    assert await browser.value("[document.body.innerText, innerWidth, innerHeight]") == ["At /other", 400, 300]
    assert (await browser.do("back")).startswith("Done.")
    assert await browser.window.url() == f"{SITE}/"
    assert await browser.window.screenshot()


async def test_a_dialog_is_accepted_and_told(browser):
    await browser.show("<button onclick='answer = confirm(`Sure?`)'>Ask</button>")
    assert await browser.do("click", x=20, y=20) == "Done. A dialog was accepted: 'Sure?'"
    assert await browser.value("answer") is True


async def test_a_page_that_never_comes_is_given_up_on(browser, monkeypatch):
    await browser.show("<a href='/never?delay=600'>On</a>")
    with monkeypatch.context() as patch:
        patch.setattr(window, "SECONDS_TO_LOAD", 0.5)
        assert "still loading" in await browser.do("click", x=20, y=20)
        assert "no answer" in await browser.do("goto", url=f"{SITE}/never?delay=600")
    assert await browser.window.screenshot()
    assert await browser.window.url() == f"{SITE}/"


async def test_chromium_has_asked_for_nothing_by_itself(browser):
    await browser.show("<form><input name=email><input type=password><textarea></textarea></form>")
    await browser.do("click", x=20, y=20)
    await browser.do("type", text="speling\tsecret\n")
    await browser.do("wait", seconds=2)
    assert browser.hosts == {"site.test"}


async def test_a_tab_that_crashes_ends_the_browser(browser):
    with pytest.raises(BrowserDied, match="lost a tab"):
        await browser.window.call("Page.crash")
