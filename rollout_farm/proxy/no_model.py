"""Takes the model's place in a run whose harnesses use none, and refuses every call."""

from typing import NoReturn

from rollout_farm.dialects.base import Request
from rollout_farm.errors import ApiError
from rollout_farm.proxy.turns import Question


class NoModel:
    name = "none"
    context_window: int | None = None
    safe_max_tokens = 0

    def relays(self, request: Request) -> bool:
        return False

    def held_up_since(self, moment: float) -> bool:
        return False

    async def answer(self, question: Question) -> NoReturn:
        raise ApiError("not_found", "this run has no model")

    async def count(self, question: Question) -> NoReturn:
        await self.answer(question)
