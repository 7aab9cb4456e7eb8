"""The trainer's side of `serve`: takes its weights, evaluates them, and prunes the steps that it has released."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from itertools import count, pairwise, takewhile
from math import inf

from rollout_farm.config.config import Config
from rollout_farm.engines.weights import Weights, check_weights
from rollout_farm.errors import ConfigError, RunError, counted
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.farm.task_source import held_out_groups
from rollout_farm.farm.weight_sender import WeightSender
from rollout_farm.store.events import OfferAccepted, OfferRefused
from rollout_farm.store.exchange import Offer, read_offer, read_released
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.samples import delete_step
from rollout_farm.store.weight_copies import delete_copies


def current_weights(output: RunFolder, run_state: RunState) -> list[Weights]:
    """What a resumed run's replicas must load: the last full weights, and the last adapter if it came after them."""
    found: list[Weights] = []
    for number in reversed(run_state.accepted_offers):
        if (offer := read_offer(output, number)) and (offer.kind != "lora" or not found):
            found.insert(0, _weights(number, offer))
            if offer.kind != "lora":
                break
    return found


class WeightWatcher:
    def __init__(
        self,
        config: Config,
        output: RunFolder,
        run_state: RunState,
        schedule: Schedule,
        sender: WeightSender,
        commit: Callable[..., Awaitable[None]],
        say: Callable[[str], None],
    ) -> None:
        self._config, self._output, self._run_state, self._schedule = config, output, run_state, schedule
        self._sender, self._commit, self._say = sender, commit, say
        self._poll = 0.1 if output.local else 1
        self._evaluated = -1
        self._copies: dict[int, tuple[str, str | None]] = {}
        """By accepted offer: its kind, and the name of its copy."""
        self._copies_deleted_at = 0
        self._needs_checkpoint = False
        """Whether the run resumed on weights that came by NCCL, and has had no checkpoint since."""
        self._idle_since = time.monotonic()
        self._may_roll_back = True
        """Until the offers that waited at the start are answered, and while a rollback is."""
        self.busy = True
        """Whether it is updating or evaluating, so that the trainer is not what the run waits for."""

    @property
    def done(self) -> bool:
        """A run with a last step and held-out tasksets ends with the evaluation of that step's weights."""
        if self._may_roll_back or self._has_old_copies:
            return False
        return not self._config.held_out or (self._evaluated >= (self._config.serve.steps or 0) and not self.busy)

    @property
    def _has_old_copies(self) -> bool:
        return not self._output.local and self._copies_deleted_at < self._run_state.offers_answered

    async def run(self) -> None:
        run_state = self._run_state
        self._evaluated = max((version for version, _ in run_state.held_out if version < run_state.version), default=-1)
        self._needs_checkpoint = await self._rests_on_nccl()
        while True:
            await self._delete_old_copies()
            await self._evaluate_if_due()
            self.busy = False
            if not await self._answer_next_offer():
                await self._sender.catch_up()
                await self._prune()
                await asyncio.sleep(self._poll)

    def check_trainer(self, now: float, awaits_checkpoint: bool) -> None:
        """Raise RunError if the run has waited for the trainer alone, and for too long."""
        run_state, patience = self._run_state, self._config.serve.trainer_timeout
        at_work = self.busy or self._schedule.open_groups.owed or run_state.unwritten
        if run_state.paused or (at_work and not awaits_checkpoint):
            self._idle_since = now
        elif now - self._idle_since > patience:
            version = f"version {run_state.version}"
            lack = f"step {run_state.next_step - 1} is written, but no weights after {version} have"
            if self._schedule.policy.takes_requests and run_state.next_step not in run_state.requests:
                lack = f"no request for step {run_state.next_step} has" if self._schedule.policy.wants_steps else lack
            if awaits_checkpoint:
                wanted = version if self._schedule.evaluating else f"{version} or later"
                lack = f"no replica has the weights sent by NCCL, and no checkpoint of {wanted} has"
            raise RunError(f"{lack} come in {patience:g} s (serve.trainer_timeout)")

    async def _answer_next_offer(self, newest: float = inf) -> bool:
        """Answer the next offer, if there is one and its version is at most `newest`."""
        number = self._run_state.offers_answered
        offer = await asyncio.to_thread(read_offer, self._output, number)
        self._may_roll_back = offer is not None and (self._may_roll_back or offer.rolls_back)
        if offer is None or self._run_state.rollback is not None or (offer.version > newest and not offer.rolls_back):
            return False
        self.busy = True
        if not offer.rolls_back:
            await self._commit(events=[await self._answer(number, offer)])
        elif refusal := await self._load_earlier(number, offer):
            self._say(f"the rollback to step {offer.version} is refused: {refusal}")
            await self._commit(events=[OfferRefused(number, refusal)])
        else:
            self._run_state.rollback = number
        return True

    async def _load_earlier(self, number: int, offer: Offer) -> str | None:
        """Nothing is abandoned until a replica has shown that it can load the weights to go on from."""
        if offer.version < 0:
            return "steps count from 0"
        if offer.version > (written := self._run_state.steps_written):
            return f"{counted(written, 'step is', 'steps are')} written, so it can go on from step {written} at most"
        if offer.kind == "nccl":
            return "it needs weights on disk: a checkpoint, or a LoRA adapter"
        try:
            assert self._config.model is not None
            await asyncio.to_thread(check_weights, _weights(number, offer), self._config.model)
            return await self._sender.send(_weights(number, offer), to_all=True)
        except ConfigError as error:
            return str(error)

    async def _answer(self, number: int, offer: Offer) -> OfferAccepted | OfferRefused:
        run_state = self._run_state
        # Replicas that have missed the present version by NCCL can take it as a checkpoint.
        restores = (offer.version, offer.kind) == (run_state.version, "checkpoint") and await self._rests_on_nccl()
        if 0 < offer.version <= run_state.version and not restores:
            # A trainer that has restarted from an earlier step is catching up. Versions only increase.
            return OfferAccepted(number, run_state.version)
        try:
            if not 0 < offer.version <= run_state.next_step:
                raise ConfigError(
                    f"a version counts the steps trained on, so it is from 1 to {run_state.next_step} now"
                )
            assert self._config.model is not None
            await asyncio.to_thread(check_weights, _weights(number, offer), self._config.model)
            refusal = await self._sender.send(_weights(number, offer), to_all=restores)
        except ConfigError as error:
            refusal = str(error)
        if refusal is None:
            self._needs_checkpoint &= offer.kind != "checkpoint"
            return OfferAccepted(number, offer.version, restores, adapter=offer.kind == "lora")
        self._say(f"version {offer.version} of the weights is refused: {refusal}")
        return OfferRefused(number, refusal)

    async def _rests_on_nccl(self) -> bool:
        present = await asyncio.to_thread(current_weights, self._output, self._run_state)
        return any(weights.kind == "nccl" for weights in present)

    async def _evaluate_if_due(self) -> None:
        """Newer weights wait meanwhile, so that a held-out score belongs to exactly one version."""
        config, version = self._config, self._run_state.version
        passed_a_mark = version // config.serve.eval_every > self._evaluated // config.serve.eval_every
        if not config.held_out or version == self._evaluated or not (passed_a_mark or version == config.serve.steps):
            return
        groups = await asyncio.to_thread(lambda: list(held_out_groups(version, self._run_state)))
        # No replica can run them yet, and the trainer may never save this version.
        while groups and (self._needs_checkpoint or not await self._sender.level()):
            if not await self._answer_next_offer():
                await asyncio.sleep(self._poll)
            elif self._run_state.version > version:
                await self._evaluate_if_due()
                return
        self._schedule.evaluate(groups)
        while self._schedule.evaluating:
            if not await self._answer_next_offer(newest=version):
                await asyncio.sleep(self._poll)
        self._evaluated = version
        for taskset in config.held_out:
            mean = self._run_state.held_out[version, taskset.label].mean
            self._say(f"version {version} scores {'nothing' if mean is None else f'{mean:.3f}'} on {taskset.label}")

    async def _delete_old_copies(self) -> None:
        """The bucket keeps the weights in use, those on offer, and the checkpoints under adapters, for a rollback."""
        run_state, output = self._run_state, self._output
        if not self._has_old_copies:
            return
        accepted, answered = list(run_state.accepted_offers), run_state.offers_answered

        def needed() -> set[str]:
            for number in accepted:
                if number not in self._copies and (offer := read_offer(output, number)):
                    self._copies[number] = offer.kind, offer.copy.name if offer.copy else None
            kinds = [self._copies[number] for number in accepted]
            names = {name for (_, name), (after, _) in pairwise(kinds) if after == "lora"} | {n for _, n in kinds[-1:]}
            waiting = takewhile(bool, (read_offer(output, number) for number in count(answered)))
            return {name for name in (*names, *(each.copy.name for each in waiting if each and each.copy)) if name}

        await asyncio.to_thread(delete_copies, output, answered, needed)
        self._copies_deleted_at = answered

    async def _prune(self) -> None:
        run_state = self._run_state
        if not self._config.serve.prune or run_state.pruned_before >= run_state.steps_written:
            return
        # Ranks may have come or gone. Those that count had a shard of the last step that rank 0 has released.
        latest = min(await asyncio.to_thread(read_released, self._output, 1), run_state.steps_written) - 1
        released = await asyncio.to_thread(read_released, self._output, run_state.ranks.get(latest, 1))
        if (before := min(released, run_state.steps_written)) > (first := run_state.pruned_before):
            await self._commit(pruned_before=before)
            for step in range(first, before):
                await asyncio.to_thread(delete_step, self._output, step)


def _weights(number: int, offer: Offer) -> Weights:
    return Weights(offer.version, offer.kind, offer.path, offer.transfer, number, in_bucket=offer.copy is not None)
