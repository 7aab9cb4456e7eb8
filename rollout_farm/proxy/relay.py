"""Answers calls from a hosted API. Only text is recorded."""

import json

import msgspec

from rollout_farm.dialects.base import Request
from rollout_farm.dialects.messages.upstream import DEFAULT_MAX_TOKENS
from rollout_farm.dialects.translation import untranslatable
from rollout_farm.engines.endpoint.client import Endpoint
from rollout_farm.engines.endpoint.estimate import estimate_tokens
from rollout_farm.engines.settings import Model
from rollout_farm.proxy.turns import Question, Turn


class Relay:
    safe_max_tokens = DEFAULT_MAX_TOKENS

    def __init__(self, model: Model, endpoint: Endpoint) -> None:
        self.name = model.name
        self.context_window = model.context_window
        self._dialect, self._effort = model.dialect, model.reasoning_effort
        self._endpoint = endpoint

    def relays(self, request: Request) -> bool:
        return request.stream and request.dialect == self._dialect

    def held_up_since(self, moment: float) -> bool:
        return self._endpoint.held_up_since(moment)

    async def answer(self, question: Question) -> Turn:
        request, position = question.request, question.position
        # A hosted API that takes seeds at all gets the harness's, not one of the run's.
        sampling = msgspec.structs.replace(question.sampling, seed=request.sampling.seed)
        is_overruled = self._effort and request.thinking.effort not in (None, self._effort)
        lost = {"reasoning_effort": json.dumps(request.thinking.effort)} if is_overruled else {}
        if question.send is not None:
            async with self._endpoint.stream(request, sampling, question.headers) as stream:
                await stream.pass_on(question.send)
            return Turn(stream.answer.reply, position, sampling, id=stream.answer.id, tail=stream.tail, overruled=lost)
        if request.prefill and self._dialect not in (request.dialect, "messages"):
            raise untranslatable("the start of a reply", self._dialect, "prefill")
        messages = [*position.history, *position.new]
        answer = await self._endpoint.complete(request, messages, sampling, question.headers, edited=question.edited)
        lost |= {} if request.dialect == self._dialect else _lost_in_translation(request, self._effort)
        return Turn(answer.reply, position, sampling, id=answer.id, body=answer.body, overruled=lost)

    async def count(self, question: Question) -> int:
        position = question.position
        if not question.edited:  # The provider counts from the request's own body, which holds what a rule withheld.
            return await self._endpoint.count_tokens(question.request, question.headers)
        return estimate_tokens([*position.history, *position.new], position.tools)


def _lost_in_translation(request: Request, sent_effort: str | None) -> dict[str, str]:
    thinking = request.thinking
    effort = None if thinking.effort == sent_effort else thinking.effort
    asked = {"thinking": thinking.enabled, "reasoning_effort": effort, "thinking_budget": thinking.budget}
    asked |= {f"chat_template_kwargs.{key}": value for key, value in json.loads(thinking.template_args or "{}").items()}
    return request.other_options | {name: json.dumps(value) for name, value in asked.items() if value is not None}
