"""Hides the values of a config that may be keys, wherever it is stored.

A mask holds a short, slow digest of its value: enough for a resumed run to notice a change, too little to name a key.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

_MASK = re.compile(r"<masked [0-9a-f]{6}>")
_ENV_OR_HEADERS = re.compile(r"env|env_vars|environment|(.+_)?headers", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"token|.*(password|authorization|client_?secret|(api|secret|access)_?key|(api|auth|access|bearer|hf|hub)_?token)",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"[\w+]+://[^/\s:]*:[^/\s]+@\S+")


def masked(value: Any, path: tuple[str, ...] = (), hidden: bool = False) -> Any:
    """A copy of a config's JSON `value` in which whatever may be a key is masked. A mask is not masked again."""
    if isinstance(value, dict):
        hidden = (
            hidden
            or _is_env_or_headers(path)
            or (path[-1:] == ("config",) and bool({"harnesses", "harness"} & {*path}))
        )
        return {key: masked(item, (*path, key), hidden or _is_secret_name(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, path, hidden or _is_secret_argument(value, at)) for at, item in enumerate(value)]
    if not isinstance(value, str) or not value or _is_mask(value):
        return value
    if hidden or _URL_WITH_PASSWORD.fullmatch(value) or (_is_env_or_headers(path) and "=" in value):
        digest = hashlib.scrypt(value.encode(errors="replace"), salt=path[-1].encode(), n=2**12, r=8, p=1, dklen=3)
        return f"<masked {digest.hex()}>"
    return value


def masks_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Where `value` has masks, as keys such as "model.env.HF_TOKEN"."""
    if _is_mask(value):
        yield ".".join(path)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from masks_in(item, (*path, str(key)))


def without_masked_entries(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Drops the masked variables, headers and flags. A masked setting stays, so that the user must give it again."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not (_is_env_or_headers(path) and _is_mask(item))}
        return {key: without_masked_entries(item, (*path, key)) for key, item in kept.items()}
    if isinstance(value, list):
        return [without_masked_entries(item, path) for item in value if not _is_mask(item)]
    return value


def _is_mask(value: Any) -> bool:
    return isinstance(value, str) and _MASK.fullmatch(value) is not None


def _is_env_or_headers(path: tuple[str, ...]) -> bool:
    # The names under [models] are the user's own.
    return bool(path) and path[:-1] != ("models",) and _ENV_OR_HEADERS.fullmatch(path[-1].replace("-", "_")) is not None


def _is_secret_name(name: str) -> bool:
    return _SECRET_NAME.fullmatch(name.replace("-", "_")) is not None


def _is_secret_argument(words: list[Any], at: int) -> bool:
    """Whether the word at `at` holds a key, as in `--hf-token=VALUE` and `--hf-token VALUE`."""
    word, before = str(words[at]), str(words[at - 1]) if at else ""
    if word.startswith("--"):
        return "=" in word and _is_secret_name(word[2:].partition("=")[0])
    return before.startswith("--") and "=" not in before and _is_secret_name(before[2:])
