"""Samples one reply in stages, so that each option acts on the part that a hosted API would apply it to.

The model reasons freely. Then we write the tokens that lead to a call or to the answer, and it goes on from there,
under a grammar if there is a schema. A request with no such option takes one stage.
"""

from array import array
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Protocol

from rollout_farm.dialects.base import Request
from rollout_farm.engines.generation import Generation
from rollout_farm.engines.grammars import Grammar, call_grammar, json_grammar, json_or_call_grammar
from rollout_farm.errors import ApiError
from rollout_farm.tokens.base import Renderer, shared
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Stretch, TokenIds, VersionSpan

_FIRST_WORDS = 7
"""With the opening tag, this many tokens show whether a model that may reason has begun to."""
_NOTHING = array("i")


class Generate(Protocol):
    """Samples up to `tokens` after the prompt and `begun`. It also stops at each token and each text in `stop`."""

    def __call__(
        self, begun: TokenIds, tokens: int, stop: Sequence[int | str], grammar: Grammar | None, experts_from: int | None
    ) -> Awaitable[Generation]: ...


class _NoRoom(Exception):
    """The reply has reached its limit, or the end of the context."""


class StagedReply:
    def __init__(self, renderer: Renderer, opener: TokenIds, generate: Generate, max_tokens: int, room: int) -> None:
        self._renderer, self._opener, self._generate = renderer, opener, generate
        self._max_tokens, self._room = max_tokens, room
        self.lead = _NOTHING
        """What we wrote before the first sampled token. It is part of the prompt."""
        self.body = Generation()
        """All stages, joined. A forced token has the logprob 0, and no version."""
        self.forced: tuple[Stretch, ...] = ()
        self.constrained: tuple[Stretch, ...] = ()
        self.sampled, self.given = array("i"), array("i")
        """The tokens of `body` that came from the engine, and those that came from us."""

    @property
    def ids(self) -> TokenIds:
        return self.lead + self.body.ids

    async def write(self, request: Request, prefill: Message | None, *, grammars: bool) -> None:
        """`grammars` says that the engine takes them."""
        with suppress(_NoRoom):
            if request.tool_choice == "required" or request.response_format is not None:
                await self._write_steered(request, grammars)
            else:
                lead = self._renderer.leads.prefill(self._opener, prefill) if prefill else _NOTHING
                await self._write_freely(request, lead)
            return
        self.body.finish = "length"

    async def _write_freely(self, request: Request, lead: TokenIds) -> None:
        """Neither a stop string nor the budget for reasoning ends the reply while the model still reasons."""
        budget = request.thinking.budget
        await self._stage(lead, request.stop, tokens=budget)
        if not (request.stop or budget) or self._ended() or len(self.sampled) >= self._max_tokens:
            return
        leads = self._renderer.leads
        if leads.reasoning(self._opener, self.ids) == "open":
            await self._reason(budget)
            is_open = leads.reasoning(self._opener, self.ids) == "open"
            if not (is_open and self._ended()):
                await self._stage(leads.to_close() if is_open else _NOTHING, request.stop)
        elif self.body.finish == "length":
            await self._stage(_NOTHING, request.stop)

    async def _write_steered(self, request: Request, grammars: bool) -> None:
        leads, opener, budget = self._renderer.leads, self._opener, request.thinking.budget
        offered = request.tools.items if request.tool_choice != "none" else ()
        names = [tool.name for tool in offered if request.forced_tool in (None, tool.name)]
        if leads.reasoning(opener, _NOTHING) == "possible":
            await self._stage(_NOTHING, [leads.closing], tokens=leads.opening_length + _FIRST_WORDS)
            if leads.reasoning(opener, self.ids) == "possible":  # It has begun something else, which is not to be.
                self.body, self.sampled = Generation(), array("i")
        if leads.reasoning(opener, self.ids) == "open":
            await self._reason(budget)
            if self._ended() and leads.reasoning(opener, self.ids) == "open":
                calls = self._renderer.parse(opener, self.ids, request.tools).tool_calls
                if calls and all(call.name in names for call in calls):
                    return
                self._take_back_end()

        calls_leads, answer = leads.to_calls(opener, self.ids, names), leads.to_answer(opener, self.ids)
        if request.tool_choice == "required" or request.response_format is None:
            lead, grammar = shared(calls_leads), None
            # In some formats a call and an answer begin alike, until the name.
            is_call = self._renderer.parse(opener, self.ids + lead, request.tools).tool_calls
            if grammars and len(names) > 1 and (answer[: len(lead)] == lead or not is_call):
                grammar = call_grammar([leads.spelled(each[len(lead) :]) for each in calls_leads])
            await self._stage(lead, request.stop, grammar=grammar)
            return
        lead, grammar = shared([answer, *calls_leads]), json_grammar(request.response_format)
        if names:
            spelled = [leads.spelled(each[len(lead) :]) for each in (answer, *calls_leads)]
            grammar = json_or_call_grammar(request.response_format, spelled[0], spelled[1:])
        await self._stage(lead, request.stop, grammar=grammar)

    async def _reason(self, budget: int | None) -> None:
        """Sample to the end of open reasoning, or of its budget."""
        left = None if budget is None else budget - len(self.sampled)
        if not self._ended() and (left is None or left > 0):
            await self._stage(_NOTHING, [self._renderer.leads.closing], tokens=left)

    def _ended(self) -> bool:
        return bool(self.body.ids) and self.body.ids[-1] in self._renderer.stop_ids

    def _take_back_end(self) -> None:
        """The end token was never fed back to the model, so nothing depends on it."""
        body = self.body
        if len(body.ids) == 1:
            self.body, self.sampled = Generation(), array("i")
            return
        body.ids.pop()
        if body.logprobs:
            body.logprobs.pop()
        if body.kept_counts:
            del body.kept_ids[-body.kept_counts.pop() :]
        spans = (VersionSpan(span.version, span.start, min(span.end, len(body.ids))) for span in body.versions)
        body.versions = tuple(span for span in spans if span.end > span.start)
        self.sampled.pop()

    async def _stage(
        self, lead: TokenIds, stop: Sequence[int | str], *, tokens: int | None = None, grammar: Grammar | None = None
    ) -> None:
        """Force `lead`, and sample on from it. If there is no room for that, nothing is added."""
        body, begun = self.body, self.ids + lead
        tokens = min(tokens or self._max_tokens, self._max_tokens - len(self.sampled), self._room - len(begun))
        try:
            if tokens < 1:
                raise ApiError("overflow", "prompt is too long: it leaves no room for the forced start of the reply")
            new = await self._generate(begun, tokens, stop, grammar, body.experts_end)
        except ApiError as refusal:
            if refusal.kind == "overflow" and body.ids:
                raise _NoRoom from None
            raise
        self.sampled += new.ids
        if not body.ids:
            self.lead, self.body, start = lead, new, 0
        else:
            start = len(body.ids) + len(lead)
            self.forced += (Stretch(len(body.ids), start),) if lead else ()
            self.given += lead
            body.join(lead, new)
        if grammar is not None:
            self.constrained += (Stretch(start, start + len(new.ids)),)
