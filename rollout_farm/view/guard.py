"""Keeps other users and sites from reading or labelling a run, and the page from loading anything but its own files."""

import re
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

PAGE = web.AppKey("page", str)
"""The page's path, which is a secret, and under which all else lies. A cookie would go to the machine's other ports."""

# Any port, as an SSH tunnel may change it. Any other name is one that somebody has pointed at this machine.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def secret_path() -> str:
    return f"/{secrets.token_hex(16)}/"


@web.middleware
async def only_our_page(request: web.Request, handler: Handler) -> web.StreamResponse:
    host = request.headers.get("Host", "")
    if not _LOOPBACK.fullmatch(host):
        raise web.HTTPForbidden(text="open this page as 127.0.0.1 or localhost")
    page = request.app[PAGE]
    if not secrets.compare_digest(request.rel_url.raw_path[: len(page)].encode(errors="replace"), page.encode()):
        raise web.HTTPForbidden(text="open the whole address that `rollout-farm view` printed; it changes each time")
    origin = request.headers.get("Origin")
    ours = origin == f"http://{host}" or (origin is None and request.method in ("GET", "HEAD"))
    # A link from elsewhere may open the page, which holds no data.
    elsewhere = request.path != page and request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")
    if elsewhere or not ours:
        raise web.HTTPForbidden(text="only the viewer's own page may ask for this")
    return await handler(request)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
