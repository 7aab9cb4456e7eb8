"""Moves one model's replicas to new weights. Each replica follows by itself, so none can hold the others back.

A replica serves only while it has all the weights that are required of it. Offered weights become required once some
replica has loaded them, and `Switching` has stopped waiting for the rest.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field

from rollout_farm.engines.nccl import NcclGroups
from rollout_farm.engines.settings import Model
from rollout_farm.engines.switching import Switching
from rollout_farm.engines.weights import Policy, Weights, policy_of
from rollout_farm.errors import FarmError, RunError, describe

_POLL_SECONDS = 0.02
_FETCH_PAUSES = (2, 10)
"""Between the tries of a replica that is behind. After the last it is restarted, perhaps on another node."""


class ReplicaLost(Exception):
    """The actor that held a replica has died. That says nothing about the model or its config."""


async def _as_they_are(weights: Weights) -> Weights:
    return weights


@dataclass(eq=False, slots=True)
class RunningReplica:
    index: int
    url: str
    update: Callable[[Weights], Awaitable[Sequence[str] | None]]
    """Gives the warnings that the engine logged meanwhile."""
    watch: Callable[[], Awaitable[str]]
    fetch: Callable[[Weights], Awaitable[Weights]] = _as_they_are
    """Brings weights to its node and checks them, and changes nothing in the replica. `update` takes the result."""
    holds: Sequence[Weights] = ()
    """What it is known to have loaded: full weights, an adapter, or the one and then the other."""


@dataclass(eq=False, slots=True)
class _Follower:
    replica: RunningReplica
    required: Sequence[Weights]
    is_busy: Callable[[], Awaitable[bool]]
    news: asyncio.Event = field(default_factory=asyncio.Event)
    loading: bool = False
    kept_out: bool = False
    """Whether it lacks weights that came by NCCL, which cannot be sent again."""

    def lacks(self, weights: Sequence[Weights]) -> list[Weights]:
        return [each for each in weights if each not in self.replica.holds]

    @property
    def serves(self) -> bool:
        return not self.lacks(self.required)


@dataclass(slots=True)
class _Offer:
    wanted: Sequence[Weights]
    """The offered weights, after any that must be under them."""
    switching: Switching
    spared: set[_Follower]
    """Those that keep what they have."""
    at_work: set[int] = field(default_factory=set)
    turns: set[int] = field(default_factory=set)
    errors: dict[int, str] = field(default_factory=dict)
    taken: bool = False
    load_failed: bool = False


class Updates:
    def __init__(
        self, model: Model, weights: Sequence[Weights], changed: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        self._model, self._changed, self._say = model, changed, say
        self.weights: Sequence[Weights] = ()
        """The newest that were accepted, which a replica that starts must load."""
        for each in weights:
            self.weights = _after(self.weights, each)
        self._followers: dict[int, _Follower] = {}
        self._offer: _Offer | None = None
        self._groups = NcclGroups(model)
        self._warnings: deque[str] = deque(maxlen=100)
        """Each is said once."""

    @property
    def policies(self) -> dict[str, Policy]:
        """By URL, what each replica that serves now samples with."""
        return {
            each.replica.url: policy_of(each.required[-1]) if each.required else Policy()
            for each in self._followers.values()
            if each.serves
        }

    @property
    def serving(self) -> bool:
        return any(each.serves for each in self._followers.values())

    @property
    def all_kept_out(self) -> bool:
        return not (self._offer or self.serving) and any(each.kept_out for each in self._followers.values())

    def is_loading(self, index: int) -> bool:
        return index in self._followers and self._followers[index].loading

    async def offer(self, weights: Weights, only: Collection[str] | None = None) -> str | None:
        """Gives the reason if no replica takes them. With `only`, the others that serve keep what they have."""
        if weights.kind == "nccl" and (refusal := await self._wait_for_group(weights)):
            return refusal
        offer = await self._offer_once(weights, only)
        # The replicas may have died of something else just then, so the weights get one more try.
        if offer.load_failed and not offer.taken and weights.kind != "nccl":
            offer = await self._offer_once(weights, only)
        return None if offer.taken else next(iter(offer.errors.values()))

    async def follow(
        self, replica: RunningReplica, is_busy: Callable[[], Awaitable[bool]], settled: asyncio.Event
    ) -> str:
        """Raises once the replica must be restarted. Sets `settled` when it first serves, or is kept out."""
        follower = self._followers[replica.index] = _Follower(replica, self.weights, is_busy)
        self._groups.started(replica.index, replica.holds)
        try:
            while True:
                follower.news.clear()
                if follower.serves:
                    follower.kept_out = False
                    settled.set()
                if (offer := self._offer) and self._has_part(follower, offer):
                    await self._take(follower, offer)
                elif not any(each.kind == "nccl" for each in follower.lacks(follower.required)):
                    await (follower.news.wait() if follower.serves else self._catch_up(follower))
                else:
                    if not follower.kept_out:
                        follower.kept_out = True
                        self._say(
                            f"replica {replica.index} missed weights sent by NCCL; it will serve after a checkpoint, "
                            "or after it joins an update that sends every tensor"
                        )
                    settled.set()
                    await follower.news.wait()
        finally:
            del self._followers[replica.index]
            if self._offer:
                self._offer.switching.remove(replica.index)
            self._changed()

    async def _wait_for_group(self, weights: Weights) -> str | None:
        """In a group that all replicas share, one that is absent would leave the others paused and waiting."""
        deadline = time.monotonic() + self._model.start_timeout
        while self._groups.is_shared(weights) and len(self._followers) < self._groups.replicas:
            if "init_info" not in weights.transfer or time.monotonic() > deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
        return self._groups.refusal(weights, {index: each.serves for index, each in self._followers.items()})

    async def _offer_once(self, weights: Weights, only: Collection[str] | None) -> _Offer:
        wanted, followers = _after(self.weights, weights), self._followers.values()
        serving = [each for each in followers if each.serves]
        chosen = [each for each in serving if only is None or each.replica.url in only] or serving
        switching = Switching((each.replica.index for each in chosen if each.lacks(wanted)), time.monotonic())
        offer = self._offer = _Offer(wanted, switching, {*serving} - {*chosen})
        offer.taken = any(not each.lacks(wanted) for each in followers)
        try:
            self._tell_followers()
            while not (switching.finished(time.monotonic()) and (offer.taken or (offer.errors and not offer.at_work))):
                if due := switching.due(time.monotonic()):
                    offer.turns.update(due)
                    self._tell_followers()
                if offer.spared and not (offer.taken or offer.errors or {*chosen} & {*followers}):
                    offer.spared.clear()  # The chosen have gone.
                    self._tell_followers()
                await asyncio.sleep(_POLL_SECONDS)
            if offer.taken:
                self._accept(offer)
            return offer
        finally:
            self._offer = None
            self._tell_followers()
            self._changed()

    def _accept(self, offer: _Offer) -> None:
        self.weights = offer.wanted
        for index, follower in self._followers.items():
            if follower not in offer.spared:
                if follower.serves and follower.lacks(offer.wanted):
                    reason = offer.errors.get(index, "it is late")
                    self._say(
                        f"replica {index} does not serve until it has version {offer.wanted[-1].version}: {reason}"
                    )
                follower.required = offer.wanted

    def _has_part(self, follower: _Follower, offer: _Offer) -> bool:
        return bool(follower.lacks(offer.wanted)) and not (
            follower in offer.spared or follower.replica.index in offer.errors
        )

    async def _take(self, follower: _Follower, offer: _Offer) -> None:
        index, switching = follower.replica.index, offer.switching
        if served := follower.serves:
            switching.add(index, time.monotonic())
        offer.at_work.add(index)
        try:
            try:
                fetched = [await self._fetch(follower, each, offer) for each in follower.lacks(offer.wanted)]
            except FarmError as error:
                offer.errors[index] = describe(error)
                return
            if served:
                takes_turn = fetched[0].kind == "checkpoint" and await follower.is_busy()
                switching.fetched(index, time.monotonic(), takes_turn)
                while self._offer is offer and index not in offer.turns:
                    follower.news.clear()
                    await follower.news.wait()
            if self._offer is offer or follower.required == offer.wanted:
                await self._load(follower, fetched)
                offer.taken = True
                if self._offer is offer:
                    follower.required = offer.wanted
                self._changed()
                if index in offer.turns:
                    switching.switched(index, time.monotonic())
        except BaseException as error:
            offer.errors[index] = reason_of(error) if isinstance(error, Exception) else f"replica {index} has gone"
            offer.load_failed = True
            raise
        finally:
            offer.at_work.discard(index)
            switching.remove(index)

    async def _fetch(self, follower: _Follower, weights: Weights, offer: _Offer) -> Weights:
        if weights.kind == "nccl":
            if weights is not offer.wanted[-1]:
                raise RunError(f"replica {follower.replica.index} lacks the weights that were sent by NCCL")
            weights = self._groups.for_replica(weights, follower.replica.index, up_to_date=follower.serves)
        return await follower.replica.fetch(weights)

    async def _catch_up(self, follower: _Follower) -> None:
        required = follower.required
        for pause in (*_FETCH_PAUSES, None):
            try:
                fetched = [await follower.replica.fetch(each) for each in follower.lacks(required)]
                break
            except FarmError as error:
                # What it was fetching is deleted once newer weights are accepted.
                if follower.required is not required or follower.news.is_set():
                    return
                if pause is None:
                    raise RunError(f"it cannot get version {required[-1].version}: {describe(error)}") from None
                await asyncio.sleep(pause)
        if follower.required is required:
            await self._load(follower, fetched)
            self._changed()

    async def _load(self, follower: _Follower, fetched: Sequence[Weights]) -> None:
        replica, follower.loading = follower.replica, True
        for weights in fetched:
            for warning in await replica.update(weights) or ():
                if warning not in self._warnings:
                    self._warnings.append(warning)
                    self._say(f"replica {replica.index} warned as it loaded version {weights.version}: {warning}")
            replica.holds = _after(replica.holds, weights)
            self._groups.loaded(replica.index, weights)
        follower.loading = False

    def _tell_followers(self) -> None:
        for follower in self._followers.values():
            follower.news.set()


def _after(held: Sequence[Weights], weights: Weights) -> Sequence[Weights]:
    """An adapter needs the last full weights under it."""
    return (*(each for each in held if each.kind != "lora" and weights.kind == "lora"), weights)


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, ReplicaLost) else describe(error)
