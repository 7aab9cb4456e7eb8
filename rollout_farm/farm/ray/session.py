"""How long Ray stays up: for one run, or for all the runs of a command. Only starting it imports it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class _Kept:
    stack: ExitStack
    started: bool = False


_kept: ContextVar[_Kept | None] = ContextVar("kept", default=None)


@contextmanager
def kept_up() -> Iterator[_Kept]:
    """The runs inside share one Ray, which the first that needs it starts."""
    with ExitStack() as stack:
        kept = _kept.get() or _Kept(stack)
        stack.callback(_kept.reset, _kept.set(kept))
        yield kept


@contextmanager
def with_ray(metrics_port: int | None = None) -> Iterator[None]:
    from rollout_farm.farm.ray.connect import connected

    with kept_up() as kept:
        if not kept.started:
            kept.stack.enter_context(connected(metrics_port))
            kept.started = True
        yield
