"""What passes between a taskset and its bridge: JSON, and errors that say which part is to blame."""

import json
import traceback
from typing import Any

from rollout_farm.process.rpc import Codec

Json = dict[str, Any]


class Fault(Exception):
    """An error from either side. `blame` is a component, or "config". `ours` says that no agent caused it."""

    def __init__(self, blame: str, message: str, retry: bool = True, details: str = "", ours: bool = False) -> None:
        super().__init__(message)
        self.blame, self.message, self.retry, self.details, self.ours = blame, message, retry, details, ours

    @classmethod
    def of(cls, blame: str, error: BaseException, where: str = "") -> "Fault":
        """Names the first and the last of a chain of exceptions, as verifiers wraps them in ones without a message."""
        chain = causes(error)
        if fault := next((link for link in chain if isinstance(link, Fault)), None):
            return fault
        named = (f"{type(link).__name__}: {link}".removesuffix(": ") for link in (error, chain[-1]))
        message = ", from ".join(dict.fromkeys(named))
        details = "".join(traceback.format_exception(error))
        ours = any(_is_outage(link, blame) for link in chain)
        return cls(blame, f"{where} raised {message}" if where else message, details=details, ours=ours)


def _is_outage(error: BaseException, blame: str) -> bool:
    """A remote sandbox that the agent has wrecked may answer 502, so that counts only from a grader's service."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return (
        status in ((429, 502, 503, 504) if blame == "grader" else (429,))
        or bool(kinds & {"ConnectionRefusedError", "gaierror", "ConnectError", "ClientConnectorError"})
        or ("InfraError" in kinds and "SandboxError" not in kinds)  # By which an environment itself says so.
    )


def causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (
        cause := chain[-1].__cause__ or next(iter(getattr(chain[-1], "exceptions", ())), None)
    ) and cause not in chain:
        chain.append(cause)
    return chain


def plain(value: Any) -> Any:
    """The value in a form that JSON can carry, even if some of it is lost."""
    return json.loads(json.dumps(value, default=lambda odd: float(odd) if hasattr(odd, "__float__") else str(odd)))


def _dump(value: Any) -> bytes:
    return json.dumps(value).encode()


def _dump_error(error: BaseException) -> bytes:
    fault = Fault.of("environment", error)
    return _dump([fault.blame, fault.message, fault.retry, fault.details, fault.ours])


CODEC = Codec(_dump, json.loads, _dump_error, lambda data: Fault(*json.loads(data)), max_bytes=256 << 20)
