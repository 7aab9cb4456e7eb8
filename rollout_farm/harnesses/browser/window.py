"""What the model sees and touches: the newest of the browser's tabs."""

import asyncio
from contextlib import suppress
from typing import Any

from rollout_farm.dialects.reading import Json
from rollout_farm.harnesses.browser.devtools import BrowserDied, CommandRefused, DevTools

SECONDS_TO_LOAD = 30.0
# A page may poll, or hold a request open for ever.
_SECONDS_FOR_REQUESTS = 2.0
_QUIET_SECONDS = 0.1
_MOST_NOTES = 5
_TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Window:
    def __init__(self, devtools: DevTools, width: int, height: int) -> None:
        self.width, self.height = width, height
        self._devtools = devtools
        self._tabs: list[str] = []
        """Oldest first. A tab's id is also that of its main frame."""
        self._tab = self._session = ""
        self._sessions: dict[str, str] = {}
        self._loading = False
        self._requests: set[str] = set()
        self._notes: list[str] = []
        devtools.listener = self._on_event

    async def open(self) -> None:
        await self._devtools.call("Browser.setDownloadBehavior", behavior="deny")
        await self._devtools.call("Target.setDiscoverTargets", discover=True)
        await self._switch_to_newest_tab()

    async def call(self, method: str, /, **params: Any) -> Json:
        return await self._devtools.call(method, self._session, **params)

    async def go_to(self, url: str) -> str:
        """Says what went wrong, if anything did."""
        try:
            async with asyncio.timeout(SECONDS_TO_LOAD):
                return str((await self.call("Page.navigate", url=url)).get("errorText") or "")
        except CommandRefused as refusal:
            return str(refusal)
        except TimeoutError:
            await self.call("Page.stopLoading")
            return f"no answer within {SECONDS_TO_LOAD:g} seconds"

    async def go_back(self) -> bool:
        """To the tab's page before this one, or else to the tab before it. False if there is neither."""
        history = await self.call("Page.getNavigationHistory")
        earlier = [entry for entry in history["entries"][: history["currentIndex"]] if entry["url"] != "about:blank"]
        if earlier:
            await self.call("Page.navigateToHistoryEntry", entryId=earlier[-1]["id"])
        elif len(self._tabs) > 1:
            await self._devtools.call("Target.closeTarget", targetId=self._tabs.pop())
        else:
            return False
        return True

    async def settle(self) -> list[str]:
        """Wait for what an action set off. Gives what happened that no screenshot shows."""
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(SECONDS_TO_LOAD):
                while True:
                    with suppress(CommandRefused):  # The page has just given way to another.
                        await self._switch_to_newest_tab()
                        await self.call("Runtime.evaluate", expression=_TWO_FRAMES, awaitPromise=True)
                        if not self._busy(clock() - started):
                            await asyncio.sleep(_QUIET_SECONDS)
                            if not self._busy(clock() - started):
                                break
                    await asyncio.sleep(_QUIET_SECONDS)
        except TimeoutError:
            # While a navigation is pending, no screenshot can be taken.
            with suppress(CommandRefused):
                await self.call("Page.stopLoading")
            self._loading = False
            self._note(f"The page was still loading after {SECONDS_TO_LOAD:g} seconds, and was stopped.")
        # Those that are left would delay every later action.
        self._requests.clear()
        notes, self._notes = self._notes, []
        return notes

    async def screenshot(self) -> str:
        """A PNG in base64."""
        return str((await self._call_with_retries("Page.captureScreenshot"))["data"])

    async def url(self) -> str:
        history = await self._call_with_retries("Page.getNavigationHistory")
        return str(history["entries"][history["currentIndex"]]["url"])

    async def _call_with_retries(self, method: str) -> Json:
        """A page may leave by itself at any moment, and the command is then refused, or never answered."""
        problem = ""
        for _ in range(3):
            try:
                async with asyncio.timeout(SECONDS_TO_LOAD):
                    await self._switch_to_newest_tab()
                    return await self.call(method)
            except (CommandRefused, TimeoutError) as error:
                problem = str(error) or "the page does not respond"
            self._notes = await self.settle()
        raise BrowserDied(f"could not do {method}: {problem}")

    def _busy(self, waited: float) -> bool:
        awaits_requests = bool(self._requests) and waited < _SECONDS_FOR_REQUESTS
        return self._loading or awaits_requests or self._tabs[-1:] != [self._tab]

    async def _switch_to_newest_tab(self) -> None:
        if not self._tabs:
            blank = (await self._devtools.call("Target.createTarget", url="about:blank"))["targetId"]
            self._tabs = self._tabs or [blank]
        if (tab := self._tabs[-1]) == self._tab:
            return
        if tab not in self._sessions:
            attached = await self._devtools.call("Target.attachToTarget", targetId=tab, flatten=True)
            self._sessions[tab] = attached["sessionId"]
        self._session, self._loading = self._sessions[tab], False
        size = {"width": self.width, "height": self.height}
        await self.call("Page.enable")
        await self.call("Network.enable", maxTotalBufferSize=0, maxPostDataSize=1)
        await self.call("Page.setInterceptFileChooserDialog", enabled=True)
        await self.call("Emulation.setDeviceMetricsOverride", **size, deviceScaleFactor=1, mobile=False)
        await self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        await self.call("Page.bringToFront")
        # A tab that a page opened began to load before we listened.
        state = await self.call("Runtime.evaluate", expression="document.readyState")
        self._loading |= state["result"].get("value") != "complete"
        self._tab = tab

    def _on_event(self, method: str, params: Json, session: str) -> None:
        match method:
            case "Target.targetCreated" if params["targetInfo"]["type"] == "page":
                if (tab := params["targetInfo"]["targetId"]) not in self._tabs:
                    if self._tabs:
                        self._note("A new tab has opened.")
                    self._tabs.append(tab)
            case "Target.targetDestroyed" if params["targetId"] in self._tabs:
                self._tabs.remove(params["targetId"])
                self._sessions.pop(params["targetId"], None)
                self._note("A tab has closed.")
            case "Target.targetCrashed" if params["targetId"] in self._tabs:
                raise BrowserDied(
                    f"lost a tab, which {'was killed' if params.get('status') == 'killed' else 'crashed'}"
                )
            case "Page.javascriptDialogOpening":
                # It is in no screenshot, and the page stands still until it is answered.
                answer = params.get("defaultPrompt", "")
                self._devtools.notify("Page.handleJavaScriptDialog", session, accept=True, promptText=answer)
                self._note(f"A dialog was accepted: {params['message']!r:.300}")
            case "Page.fileChooserOpened":
                self._note("The page asks for a file, which this browser cannot give.")
            case _ if session != self._session:
                pass
            case "Page.frameStartedLoading" | "Page.frameStoppedLoading" if params["frameId"] in self._tabs:
                self._loading = method == "Page.frameStartedLoading"
            case "Page.loadEventFired":
                self._loading = False
            case "Network.requestWillBeSent":
                self._requests.add(params["requestId"])
            case "Network.loadingFinished" | "Network.loadingFailed":
                self._requests.discard(params["requestId"])

    def _note(self, note: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes.append(note)
