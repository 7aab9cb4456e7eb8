"""Sorts a hosted API's errors into refusals of one request and failures, and keeps the key out of what they say."""

from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp

from rollout_farm.dialects.refusals import Forbidden
from rollout_farm.engines.retrying import Unavailable
from rollout_farm.errors import ApiError, Failure, describe


def is_refusal(error: ApiError) -> bool:
    """Whether the provider says that this request is at fault. `proxy/controls.py` finds out if that is so."""
    return error.kind in ("invalid", "overflow", "too_large") or isinstance(error, Forbidden)


class ProviderErrors:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self._url = url
        self._api_key = api_key
        self._timeout = timeout

    @contextmanager
    def classified(self) -> Iterator[None]:
        """Lets a refusal of the request out as an ApiError, and turns every other error into a Failure."""
        try:
            yield
        except ApiError as error:
            if error.kind == "unauthorized":
                raise Failure("account", self.clean(f"{self._url}: {error.message}"), retry=False) from None
            if not is_refusal(error):
                raise self.failure(error.message) from None
            raise type(error)(error.kind, self.clean(error.message), error.param and self.clean(error.param)) from None
        except TimeoutError:
            raise self.failure(f"no complete reply within model.timeout ({self._timeout:g} s)", outage=True) from None
        except aiohttp.ClientError as error:
            raise self.failure(f"the stream broke off: {describe(error)}") from None

    def failure(self, problem: str, retry: bool = True, *, outage: bool = False) -> Failure:
        return (Unavailable if outage else Failure)("engine", self.clean(f"{self._url}: {problem}"), retry)

    def clean(self, text: str) -> str:
        return " ".join((text.replace(self._api_key, "[key]") if self._api_key else text).split())[:1000]
