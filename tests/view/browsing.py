"""Opens the viewer in Chromium. A test takes the `web_browser` fixture, and is marked `heavy`."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.view.runs import served

expect.set_options(timeout=60_000)


@contextmanager
def opened(browser, *writers, **context_options):
    """A page on which nothing may go wrong, and that may ask for nothing but the viewer's files and answers."""
    with served(*writers) as url, browser.new_context(base_url=url, **context_options) as context:
        page, problems, asked = context.new_page(), [], []
        page.set_default_timeout(60_000)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("request", lambda request: asked.append(request.url))
        yield page
        assert problems == []
        allowed = (f"{url}static/", f"{url}api/", "data:image/png")
        assert [each for each in asked if each != url and not each.startswith(allowed)] == []


def visit(page, address, selector):
    page.goto(f"#/{address}")
    expect(page.locator(f"{selector}, [role=alert]").first).to_be_visible()
    assert page.locator("[role=alert]").all_inner_texts() == []


@contextmanager
def held_back(page, name):
    """The page's requests for `api/NAME` get no answer until the block ends."""
    waiting, pattern = [], f"**/api/{name}?*"
    page.route(pattern, lambda route: route.continue_() if waiting is None else waiting.append(route))
    yield
    routes, waiting = waiting, None
    for route in routes:
        route.continue_()
