"""Reads the parameters of a page's address, which a person may have typed."""

import math
from collections.abc import Collection, Mapping

from rollout_farm.errors import ConfigError

Query = Mapping[str, str]
PAGE_ROWS = 50


def number(query: Query, key: str) -> float | None:
    if not query.get(key):
        return None
    try:
        if math.isfinite(value := float(query[key])):
            return value
    except ValueError:
        pass
    raise ConfigError(f"{key} should be a number, not {query[key]!r:.40}")


def choice(query: Query, key: str, options: Collection[str]) -> str:
    """The first of `options` is the default."""
    value = query.get(key) or next(iter(options))
    if value not in options:
        raise ConfigError(f"{key} should be one of {', '.join(filter(None, options))}, not {value!r:.40}")
    return value


def paging(query: Query, pages: int) -> dict[str, int]:
    """Pages count from 1. One that does not exist becomes the nearest that does."""
    pages = max(pages, 1)
    return {"page": min(max(int(number(query, "page") or 1), 1), pages), "pages": pages}


def page_of(query: Query, count: int, size: int = PAGE_ROWS) -> tuple[slice, dict[str, int]]:
    place = paging(query, math.ceil(count / size))
    return slice((place["page"] - 1) * size, place["page"] * size), place
