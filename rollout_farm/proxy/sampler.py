"""Answers calls from an engine that takes and gives token ids.

A prompt is the stored ids of the branch so far, then those of the new messages. Nothing sampled is tokenised again.
"""

import asyncio
import json
from array import array
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile

import msgspec

from rollout_farm.dialects.base import Reply, Request
from rollout_farm.engines.client import TokenEngine
from rollout_farm.engines.generation import Generation
from rollout_farm.engines.grammars import Grammar
from rollout_farm.engines.routing import Route
from rollout_farm.errors import ApiError, Failure
from rollout_farm.proxy.stages import StagedReply
from rollout_farm.proxy.turns import Question, Turn
from rollout_farm.tokens.base import Renderer, Rendering
from rollout_farm.tokens.formats.values import is_json
from rollout_farm.trace.branches import branches
from rollout_farm.trace.calls import Finish, Usage
from rollout_farm.trace.graph import Position
from rollout_farm.trace.messages import Image, Message, Tools
from rollout_farm.trace.trace import TokenIds, Tokens, Trace, token_digest

# More new text than this is tokenised in a thread, so that it holds up no other rollout.
_INLINE_CHARACTERS = 16_384
_SEED_STEP = 1 << 24


@dataclass(frozen=True, slots=True)
class _Prompt:
    position: Position
    stored: list[Tokens]
    stored_length: int
    rendering: Rendering
    renderer: Renderer
    """With the request's own template variables."""

    @property
    def length(self) -> int:
        """New images count as one token each: only the engine knows their size."""
        return self.stored_length + sum(len(piece.ids) for piece in self.rendering.pieces) + len(self.rendering.opener)


class Sampler:
    def __init__(self, name: str, renderer: Renderer, engine: TokenEngine, context_window: int, experts: bool) -> None:
        self.name = name
        self.context_window: int | None = context_window
        self.safe_max_tokens = context_window
        self.engine = engine
        self._window = context_window
        self._renderer = renderer
        self._experts = experts

    def relays(self, request: Request) -> bool:
        return False

    def held_up_since(self, moment: float) -> bool:
        return self.engine.held_up_since(moment)

    async def count(self, question: Question) -> int:
        position, tools = question.position, question.position.tools
        if fewest := self._renderer.far_over(position.new, Tools() if position.path else tools, self._window):
            return fewest
        return (await self._prompt(question, self._renderer.switches(question.request.thinking).template_args)).length

    async def answer(self, question: Question) -> Turn:
        request, prefill = question.request, None
        self._check(question)
        if request.prefill:
            prefill = request.messages[-1] if request.messages[-1].text or request.messages[-1].reasoning else None
            question = replace(question, position=question.position.before_last(question.trace))
        template_args, overruled = self._renderer.switches(request.thinking)
        prompt = await self._prompt(question, template_args)
        position, pieces, opener = prompt.position, prompt.rendering.pieces, prompt.rendering.opener
        room = self._window - prompt.length
        if room < 1:
            raise ApiError("overflow", f"prompt is too long: {prompt.length} tokens > {self._window - 1} maximum")
        asked = await self.engine.truncation.fit(question.sampling, question.trains)
        if asked.seed is not None and not await self.engine.takes_seeds():
            asked = msgspec.structs.replace(asked, seed=None)
        temperature = 1.0 if asked.temperature is None else asked.temperature
        sampling = msgspec.structs.replace(
            asked, temperature=temperature, max_tokens=min(asked.max_tokens or room, room)
        )

        ids = _for_engine([*prompt.stored, *pieces, Tokens(opener)])
        images = _image_urls([*position.history, *position.new])

        def generate(
            begun: TokenIds, tokens: int, stop: Sequence[int | str], grammar: Grammar | None, experts_from: int | None
        ) -> Awaitable[Generation]:
            # The same seed again would repeat the random numbers of an earlier stage.
            seed = sampling.seed if sampling.seed is None else (sampling.seed + next(stages) * _SEED_STEP) % 2**63
            # The last stored token was sampled but never fed back, so its experts come with this call.
            experts_from = experts_from or max(prompt.stored_length - 1, 0)
            return self.engine.generate(
                ids + begun if begun else ids,
                msgspec.structs.replace(sampling, max_tokens=tokens, seed=seed),
                question.route,
                stop_ids=self._renderer.stop_ids.union(each for each in stop if isinstance(each, int)),
                stop=[each for each in stop if isinstance(each, str)],
                images=images,
                grammar=grammar,
                experts_from=experts_from if self._experts else None,
                encoder=question.encoder,
                trains=question.trains,
            )

        stages, staged = count(), StagedReply(prompt.renderer, opener, generate, sampling.max_tokens or room, room)
        try:
            await staged.write(request, prefill, grammars=self.engine.takes_grammars)
        except ApiError as refusal:
            # Nothing else in the engine's request comes from the agent.
            if refusal.kind == "overflow" or images or request.stop or request.response_format is not None:
                raise
            raise Failure("engine", f"it refused a request of ours: {refusal}") from refusal

        generation, lead = staged.body, opener + staged.lead
        seen, defect = generation.expanded or (ids + staged.lead if staged.lead else ids), generation.defect
        if generation.expanded is not None:
            pieces = _expanded(prompt, generation)
            if token_digest([*(t.ids for t in (*prompt.stored, *pieces)), lead]) != token_digest([seen]):
                defect = defect or "the engine expanded the images in a way that does not fit the prompt"
        tokens = Tokens(
            ids=lead + generation.ids,
            body_start=len(lead),
            body_end=len(lead) + len(generation.ids),
            logprobs=None if defect else generation.logprobs,
            versions=generation.versions,
            experts=generation.experts and generation.experts.pack(),
            forced=staged.forced,
            constrained=staged.constrained,
        )
        if generation.kept_ids and not defect:
            tokens.kept_ids, tokens.kept_counts = generation.kept_ids, generation.kept_counts
        usage = Usage(len(seen) + tokens.num_forced, len(staged.sampled), generation.cached_tokens)
        hosted = {"tools": json.dumps(request.hosted_tools)} if request.hosted_tools else {}
        return Turn(
            self._reply(request, opener, staged.ids, generation.finish, usage),
            position,
            sampling,
            pieces,
            tokens,
            token_digest([seen, staged.given]),
            defect,
            sampled_digest=token_digest([staged.sampled]),
            template_args=template_args,
            overruled=request.other_options | overruled | hosted,
            prefill=prefill,
        )

    def fit_to(self, teacher: "Sampler") -> None:
        """Keep every branch short enough for `teacher`, whose engine needs room for one token more."""
        self.context_window = self._window = min(self._window, teacher._window - 1)

    async def teach(self, trace: Trace, route: Route) -> None:
        """Fill in this model's logprobs for the tokens that take loss in another model's trace."""
        for branch in branches(trace):
            if not branch.trained:
                continue
            nodes = [trace.nodes[index] for index in branch.nodes if index <= max(branch.trained)]
            stretches = [node.tokens for node in nodes if node.tokens]
            images = _image_urls(trace.messages[node.message] for node in nodes)
            logprobs, start = await self.engine.score(_for_engine(stretches), route, images=images), 0
            for index, tokens in zip(branch.nodes, stretches, strict=False):
                if index in branch.trained:
                    tokens.ref_logprobs = logprobs[start + tokens.body_start : start + tokens.body_end]
                start += len(tokens.ids)

    def _check(self, question: Question) -> None:
        """Refuse what cannot be answered, before anything is tokenised."""
        request, position = question.request, question.position
        forces_call = request.tool_choice == "required"
        if forces_call and not any(request.forced_tool in (None, tool.name) for tool in request.tools.items):
            raise ApiError("invalid", "this engine cannot run a provider's own tool", "tool_choice")
        if request.prefill and (forces_call or request.response_format is not None):
            raise ApiError(
                "invalid", "a reply that you have begun can take neither a schema nor a forced call", "prefill"
            )
        if request.response_format is not None and not forces_call:
            self.engine.require_grammars()
        if fewest := self._renderer.far_over(position.new, Tools() if position.path else position.tools, self._window):
            raise ApiError(
                "overflow", f"prompt is too long: {fewest} tokens > {self._window - 1} maximum (a low estimate)"
            )

    async def _prompt(self, question: Question, template_args: str) -> _Prompt:
        position, trace, renderer = question.position, question.trace, self._renderer.with_args(template_args)
        if position.path:
            before = self._renderer.with_args(trace.calls[trace.nodes[position.path[-1]].call or 0].template_args)
            starts_otherwise = before is not renderer and before.preamble != renderer.preamble
            by_another_model = trace.nodes[position.path[-1]].tokens is None
            if starts_otherwise or by_another_model or renderer.restarts(position.history, position.new):
                position = position.from_the_start()
        stored = [tokens for index in position.path if (tokens := question.trace.nodes[index].tokens)]

        def render() -> Rendering:
            if not stored:
                own = list(takewhile(lambda message: message.digest in question.task_prompt, position.new))
                return renderer.render(position.new, position.tools, len(own))
            sampled = stored[-1].ids[stored[-1].body_start :]
            return renderer.extend(position.history, sampled, position.new, position.tools)

        size = sum(len(message.text) for message in position.new)
        if position.tools and not stored:
            size += len(msgspec.json.encode(position.tools))
        rendering = await asyncio.to_thread(render) if size > _INLINE_CHARACTERS else render()
        return _Prompt(position, stored, sum([len(tokens.ids) for tokens in stored]), rendering, renderer)

    def _reply(self, request: Request, opener: TokenIds, ids: TokenIds, ending: str, usage: Usage) -> Reply:
        renderer = self._renderer
        message = renderer.parse(opener, ids, Tools() if request.tool_choice == "none" else request.tools, request.stop)
        ended = bool(ids) and ids[-1] in renderer.stop_ids
        finish: Finish = "length" if ending == "length" else "tool_calls" if message.tool_calls else "stop"
        stop_string = None
        cut_call = finish == "tool_calls" and request.stop and not is_json(message.tool_calls[-1].arguments)
        if request.stop and (finish == "stop" or cut_call) and not ended:
            text = renderer.decode(ids)
            stop_string = max((stop for stop in request.stop if stop in text), key=text.rindex, default=None)
        return Reply(message, finish, usage, stop_string)


def _for_engine(stretches: Iterable[Tokens]) -> TokenIds:
    return array("i", b"".join([tokens.unexpanded or tokens.ids for tokens in stretches]))


def _image_urls(messages: Iterable[Message]) -> list[str]:
    return [part.url for message in messages for part in message.content if type(part) is Image]


def _expanded(prompt: _Prompt, generation: Generation) -> list[Tokens]:
    """The new pieces, with each image's placeholder replaced by the tokens that the engine put there."""
    seen, start = generation.expanded or array("i"), prompt.stored_length
    spans: Sequence[tuple[int, int]] = [span for span in generation.image_spans if span[0] >= start]
    pieces = []
    for piece in prompt.rendering.pieces:
        length, body_start, body_end, grew = len(piece.ids), piece.body_start, piece.body_end, False
        while spans and (at := spans[0][0] - start) < length:
            growth, spans, grew = spans[0][1] - 1, spans[1:], True
            length += growth
            body_start += growth * (at < body_start)
            body_end += growth * (at < body_end)
        pieces.append(
            Tokens(seen[start : start + length], body_start, body_end, unexpanded=piece.ids) if grew else piece
        )
        start += length
    return pieces
