"""The model's one tool. Whatever is wrong with a call goes back to the model as text."""

import asyncio
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollout_farm.harnesses.browser import keys
from rollout_farm.harnesses.browser.devtools import CommandRefused
from rollout_farm.harnesses.browser.window import Window
from rollout_farm.trace.messages import Tool

Distance = Annotated[float, Meta(ge=-1e6, le=1e6)]
_DRAG_STEPS = 5


class BadAction(Exception):
    pass


class _Action(msgspec.Struct, tag_field="action", tag=str.lower):
    pass


class Click(_Action):
    x: float
    y: float
    button: Literal["left", "middle", "right"] = "left"
    count: Annotated[int, Meta(ge=1, le=3)] = 1


class Move(_Action):
    x: float
    y: float


class Drag(_Action):
    x: float
    y: float
    dx: Distance = 0
    dy: Distance = 0


class Scroll(_Action):
    x: float | None = None
    y: float | None = None
    dx: Distance = 0
    dy: Distance = 0


class Type(_Action):
    text: Annotated[str, Meta(max_length=4000)]


class Press(_Action):
    key: Annotated[str, Meta(max_length=100)]


class Goto(_Action):
    url: str


class Back(_Action):
    pass


class Wait(_Action):
    seconds: Annotated[float, Meta(ge=0, le=30)] = 1


Action = Click | Move | Drag | Scroll | Type | Press | Goto | Back | Wait


def tool(width: int, height: int) -> Tool:
    description = (
        f"Act in the browser, whose window is {width} by {height} pixels, counted from the top left. "
        "A screenshot follows. The actions, with their arguments: click (x, y, and perhaps button, count); "
        "move (x, y) to hover; drag (x, y, dx, dy); scroll (dx, dy, and perhaps x, y), where a positive dy is down; "
        "type (text) into the focused field; press (key), such as Enter or Control+a; goto (url); "
        "back; wait (seconds)."
    )
    names = ["click", "move", "drag", "scroll", "type", "press", "goto", "back", "wait"]
    properties = {
        "action": {"type": "string", "enum": names},
        **{name: {"type": "integer"} for name in ("x", "y", "dx", "dy", "count")},
        "button": {"type": "string", "enum": ["left", "middle", "right"]},
        **{name: {"type": "string"} for name in ("text", "key", "url")},
        "seconds": {"type": "number"},
    }
    return Tool("browser", description, {"type": "object", "properties": properties, "required": ["action"]})


async def perform(window: Window, start_url: str, arguments: str) -> str:
    try:
        await _do(window, start_url, _read(arguments))
        result = "Done."
    except (BadAction, CommandRefused) as error:
        result = f"Error: {error!s:.600}"
    return " ".join([result, *await window.settle()])


def _read(arguments: str) -> Action:
    try:
        # Some models fill in every property, with null where it does not apply.
        given = msgspec.json.decode(arguments, type=dict[str, Any])
        action: Action = msgspec.convert({k: v for k, v in given.items() if v is not None}, Action, strict=False)
    except (ValueError, RecursionError) as error:
        raise BadAction(f'the arguments must be JSON like {{"action": "click", "x": 10, "y": 20}}: {error}') from None
    return action


async def _do(window: Window, start_url: str, action: Action) -> None:
    match action:
        case Click(x, y, button, count):
            await _mouse(window, "mouseMoved", x, y)
            for nth in range(1, count + 1):
                await _mouse(window, "mousePressed", x, y, button=button, clickCount=nth)
                await _mouse(window, "mouseReleased", x, y, button=button, clickCount=nth)
        case Move(x, y):
            await _mouse(window, "mouseMoved", x, y)
        case Drag(x, y, dx, dy):
            _check_point(window, x + dx, y + dy)
            await _mouse(window, "mouseMoved", x, y)
            await _mouse(window, "mousePressed", x, y, button="left", clickCount=1)
            for share in (step / _DRAG_STEPS for step in range(1, _DRAG_STEPS + 1)):
                await _mouse(window, "mouseMoved", x + dx * share, y + dy * share, button="left", buttons=1)
            await _mouse(window, "mouseReleased", x + dx, y + dy, button="left", clickCount=1)
        case Scroll(x, y, dx, dy):
            if not (dx or dy):
                raise BadAction("give dx or dy, in pixels")
            at = (window.width / 2 if x is None else x, window.height / 2 if y is None else y)
            await _mouse(window, "mouseWheel", *at, deltaX=dx, deltaY=dy)
        case Type(text):
            for event in keys.typing(text):
                await window.call("Input.dispatchKeyEvent", **event)
        case Press(key):
            try:
                events = keys.chord(key)
            except ValueError as error:
                raise BadAction(error) from None
            for event in events:
                await window.call("Input.dispatchKeyEvent", **event)
        case Goto(url):
            # Other schemes would read files, run scripts or change the browser's settings.
            if url != start_url and not url.lower().startswith(("http://", "https://")):
                raise BadAction("the url must start with http:// or https://")
            if problem := await window.go_to(url):
                raise BadAction(f"the page did not open: {problem}")
        case Back():
            if not await window.go_back():
                raise BadAction("there is no earlier page")
        case Wait(seconds):
            await asyncio.sleep(seconds)


async def _mouse(window: Window, kind: str, x: float, y: float, **details: Any) -> None:
    _check_point(window, x, y)
    await window.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, **details)


def _check_point(window: Window, x: float, y: float) -> None:
    if not (0 <= x < window.width and 0 <= y < window.height):
        raise BadAction(f"({x:g}, {y:g}) is outside the window, which is {window.width} by {window.height} pixels")
