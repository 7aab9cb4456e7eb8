"""Answers calls from an engine that takes and gives token ids.

A prompt is the stored ids of the branch so far, then those of the new messages. Nothing sampled is tokenised again.
"""

import asyncio
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from rollout_farm.dialects.base import Reply, Request
from rollout_farm.engines.client import TokenEngine
from rollout_farm.engines.generation import Generation
from rollout_farm.engines.routing import Route
from rollout_farm.errors import ApiError, Failure
from rollout_farm.proxy.turns import Question, Turn
from rollout_farm.tokens.base import Renderer, Rendering
from rollout_farm.trace.branches import branches
from rollout_farm.trace.calls import Finish, Usage
from rollout_farm.trace.graph import Position
from rollout_farm.trace.messages import Image, Message
from rollout_farm.trace.trace import TokenIds, Tokens, Trace, token_digest

# More new text than this is tokenised in a thread, so that it holds up no other rollout.
_INLINE_CHARACTERS = 16_384


@dataclass(frozen=True, slots=True)
class _Prompt:
    position: Position
    stored: list[Tokens]
    stored_length: int
    rendering: Rendering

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
        return (await self._prompt(question)).length

    async def answer(self, question: Question) -> Turn:
        request = question.request
        if request.tool_choice == "required":
            raise ApiError("invalid", "this engine cannot force a tool call; use tool_choice 'auto'", "tool_choice")
        prompt = await self._prompt(question)
        position, pieces, opener = prompt.position, prompt.rendering.pieces, prompt.rendering.opener
        room = self._window - prompt.length
        if room < 1:
            raise ApiError("overflow", f"prompt is too long: {prompt.length} tokens > {self._window - 1} maximum")
        asked = question.sampling
        if asked.seed is not None and not await self.engine.takes_seeds():
            asked = msgspec.structs.replace(asked, seed=None)
        temperature = 1.0 if asked.temperature is None else asked.temperature
        sampling = msgspec.structs.replace(
            asked, temperature=temperature, max_tokens=min(asked.max_tokens or room, room)
        )

        ids = _for_engine([*prompt.stored, *pieces, Tokens(opener)])
        images = _image_urls([*position.history, *position.new])
        try:
            generation = await self.engine.generate(
                ids,
                sampling,
                question.route,
                stop_ids=self._renderer.stop_ids,
                stop=request.stop,
                images=images,
                schema=request.response_format,
                # The last stored token was sampled but never fed back, so its experts come with this call.
                experts_from=max(prompt.stored_length - 1, 0) if self._experts else None,
                encoder=question.encoder,
            )
        except ApiError as refusal:
            # Nothing else in the engine's request comes from the agent.
            if refusal.kind == "overflow" or images or request.stop or request.response_format is not None:
                raise
            raise Failure("engine", f"it refused a request of ours: {refusal}") from refusal

        seen, defect = generation.expanded or ids, generation.defect
        if generation.expanded is not None:
            pieces = _expanded(prompt, generation)
            if token_digest([*(t.ids for t in (*prompt.stored, *pieces)), opener]) != token_digest([seen]):
                defect = defect or "the engine expanded the images in a way that does not fit the prompt"
        tokens = Tokens(
            ids=opener + generation.ids,
            body_start=len(opener),
            body_end=len(opener) + len(generation.ids),
            logprobs=None if defect else generation.logprobs,
            versions=generation.versions,
            experts=generation.experts,
        )
        reply = self._reply(
            request, opener, generation, Usage(len(seen), len(generation.ids), generation.cached_tokens)
        )
        return Turn(reply, position, sampling, pieces, tokens, token_digest([seen]), defect)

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

    async def _prompt(self, question: Question) -> _Prompt:
        position = question.position
        if position.path and self._renderer.restarts(position.history, position.new):
            position = position.from_the_start()
        stored = [tokens for index in position.path if (tokens := question.trace.nodes[index].tokens)]

        def render() -> Rendering:
            if not stored:
                return self._renderer.render(position.new, position.tools)
            sampled = stored[-1].ids[stored[-1].body_start :]
            return self._renderer.extend(position.history, sampled, position.new, position.tools)

        size = sum(len(message.text) for message in position.new)
        if position.tools and not stored:
            size += len(msgspec.json.encode(position.tools))
        rendering = await asyncio.to_thread(render) if size > _INLINE_CHARACTERS else render()
        return _Prompt(position, stored, sum([len(tokens.ids) for tokens in stored]), rendering)

    def _reply(self, request: Request, opener: TokenIds, generation: Generation, usage: Usage) -> Reply:
        ids, renderer = generation.ids, self._renderer
        message = renderer.parse(opener, ids, request.tools, request.stop)
        ended = bool(ids) and ids[-1] in renderer.stop_ids
        if message.tool_calls and request.tool_choice == "none":
            message = Message.of("assistant", renderer.decode(ids[:-1] if ended else ids))
        finish: Finish = "length" if generation.finish == "length" else "tool_calls" if message.tool_calls else "stop"
        stop_string = None
        if request.stop and finish == "stop" and not ended:
            text = renderer.decode(ids)
            stop_string = min((stop for stop in request.stop if stop in text), key=text.index, default=None)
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
