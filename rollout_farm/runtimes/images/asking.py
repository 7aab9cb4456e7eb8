"""Asks a registry itself for what engines leave out of their errors: Retry-After, and whether a login is wrong."""

import asyncio
import base64
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import aiohttp

from rollout_farm.runtimes.images.registries import HUB, HUB_SERVER, Login, Reference, is_loopback

TIMEOUT = 20


def refuses(host: str, login: Login) -> bool:
    """This is the check that `docker login` makes. False also if the registry cannot be asked."""
    response = asyncio.run(_get(host, "", login))
    return response is not None and response.status == 401


def retry_after(reference: Reference, login: Login | None) -> float | None:
    """The seconds that the registry wants us to wait, if it says."""
    response = asyncio.run(_get(reference.host, f"{reference.path}/manifests/{reference.version[1:]}", login))
    if response is not None and response.status == 429:
        value = response.headers.get("Retry-After", "")
        with suppress(ValueError):
            return int(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    return None


async def _get(host: str, path: str, login: Login | None) -> aiohttp.ClientResponse | None:
    async def get(url: str, authorization: str | None, **query: str) -> aiohttp.ClientResponse:
        headers = {"Authorization": authorization} if authorization else {}
        response = await http.get(url, headers=headers, params=query, allow_redirects=False)
        await response.read()
        return response

    if login and login.is_token:
        return None
    url = f"{'http' if is_loopback(host) else 'https'}://{HUB_SERVER if host == HUB else host}/v2/{path}"
    basic = f"Basic {base64.b64encode(f'{login.username}:{login.password}'.encode()).decode()}" if login else None
    with suppress(aiohttp.ClientError, OSError, ValueError, KeyError):
        async with aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(TIMEOUT), trust_env=not is_loopback(host)
        ) as http:
            if (response := await get(url, None)).status != 401:
                return response
            if not (challenge := response.headers["WWW-Authenticate"]).lower().startswith("bearer"):
                return await get(url, basic)
            query = dict(re.findall(r'(realm|service|scope)="([^"]*)"', challenge))
            realm = urlsplit(query.pop("realm"))
            if realm.scheme == "https" or (is_loopback(host) and is_loopback(realm.netloc)):
                if (response := await get(realm.geturl(), basic, **query)).status != 200:
                    return response
                granted = await response.json(content_type=None)
                return await get(url, f"Bearer {granted.get('token') or granted['access_token']}")
    return None
