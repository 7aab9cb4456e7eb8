"""Writes a harder variant of a task, and has its answer confirmed by a model that has not seen it."""

import re
from collections.abc import Collection
from typing import Any, Literal

from rollout_farm.forge.item_taskset import Dropped, ItemTaskset
from rollout_farm.judges.asking import ask, fields
from rollout_farm.judges.transcript import Exhibit
from rollout_farm.tasksets import answers
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.numbers import parse_number
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Trace

Reward = Literal["exact", "contains", "number"]

_WRITE = (
    "Write one new problem of the same kind that is a little harder, as by one more step or condition. It must stand "
    "alone, ask for its answer in the same form, and have exactly one right answer{form}. Reply in this form:\n"
    "Problem: ...\nSolution: (work it out)\nAnswer: (the answer alone)"
)
_SOLVE = 'Solve the problem. End your reply with "Answer:" and the answer alone.'
_MARK = re.compile(r"\banswer[*_]{0,2}:[*_]{0,2}", re.IGNORECASE)


class Variants(ItemTaskset):
    writer: str | None
    checker: str | None
    guidance: str
    max_tokens: int
    reward: Reward
    count: int
    """Stored with the run so that it cannot change, which would give the later rounds other parents."""

    def model_names(self) -> Collection[str | None]:
        return {self.writer, self.checker}

    async def make(self, item: dict[str, Any], attempt: Attempt, metrics: dict[str, float]) -> Any:
        parent = [Exhibit.of_text("Problem", item["prompt"]), Exhibit.of_text("Its answer", item["answer"])]
        request = _WRITE.format(form=", which is a number" if self.reward == "number" else "")
        async with attempt.consult("writer", self.writer) as access:
            instructions = f"You write practice problems. {self.guidance}".strip()
            draft = await ask(access, instructions, parent, request, self._read, labels=(), max_tokens=self.max_tokens)
        prompt, answer = draft.value
        if duplicate_key(prompt) == duplicate_key(item["prompt"]):
            raise Dropped("duplicate", prompt)
        task = Task(id=item["id"], prompt=prompt, answer=answer)
        if self.reward == "contains" and self._earns(task, prompt):
            raise Dropped("answer_in_problem", f"{prompt} ({answer})")
        async with attempt.consult("checker", self.checker) as access:
            role, problem = "You solve problems.", [Exhibit.of_text("Problem", prompt)]
            reply = await ask(access, role, problem, _SOLVE, str, labels=(), max_tokens=self.max_tokens)
        if not self._earns(task, said := _MARK.split(reply.text)[-1]):
            raise Dropped("answer_not_confirmed", f"{prompt} ({answer}); the checker said: {said.strip()[-200:]}")
        return {"prompt": prompt, "answer": answer}

    def _read(self, reply: str) -> tuple[str, str]:
        found = fields(reply, "Problem", "Solution", "Answer")
        answer = found["Answer"].splitlines()[0].strip()
        if self.reward == "number":
            answer = answer.removesuffix(".").strip("*$€£% ")
            if parse_number(answer) is None:
                raise ValueError('after "Answer:" must come one number, and nothing else')
        if answer.startswith("#"):
            raise ValueError('the answer may not start with "#"')
        return found["Problem"], answer

    def _earns(self, task: Task, reply: str) -> bool:
        return bool(getattr(answers, self.reward)(task, Trace.of(Message.of("assistant", reply))))


def duplicate_key(prompt: str) -> str:
    """The same for two problems that differ only in case and spacing."""
    return "".join(prompt.casefold().split())
