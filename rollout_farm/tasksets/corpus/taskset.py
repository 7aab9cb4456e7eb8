"""The `corpus` taskset: a table of questions, and a tool that searches the documents."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import PositiveInt, field_validator

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets import hooks
from rollout_farm.tasksets.corpus import index
from rollout_farm.tasksets.corpus.matching import gives
from rollout_farm.tasksets.table import Table
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.trace.trace import Trace

HOW_TO_ANSWER = 'End your reply with "Answer:" and the answer alone, in as few words as you can.'


@hooks.reward(isolated=False)
def _answer(task: Task, trace: Trace) -> bool:
    return gives(trace.last_reply, task.answer or "")


class Corpus(Table):
    corpus: ConfigPath
    """The corpus.sqlite that `forge docs` wrote."""
    results: PositiveInt = 3
    """A search gives this many passages."""
    reward: str = "answer"
    """With "answer", the final answer must have the same words as the task's. A table's rewards work too."""
    system_prompt: str | None = f"Use the search tool to find the answer in the documents. {HOW_TO_ANSWER}"

    @field_validator("reward")
    @classmethod
    def _known_reward(cls, reward: str) -> str:
        return reward if reward == "answer" else Table._known_reward(reward)

    def configured_hooks(self) -> Mapping[str, Callable[..., Any]]:
        return {"answer": _answer} if self.reward == "answer" else super().configured_hooks()

    def tasks(self) -> Iterator[Task | Refused]:
        index.search(self.corpus, "any", 1)
        yield from super().tasks()

    def complete(self, task: Task) -> Task:
        if self.reward == "answer" and not gives(f"Answer: {task.answer or ''}", task.answer or ""):
            raise ConfigError(f"it has no answer that a reply could match: {task.answer!r:.60}")
        return task

    @hooks.tool
    def search(self, query: str) -> str:
        """Search the documents, and get the passages that match best.

        Args:
            query: Words that the passage is likely to hold.
        """
        try:
            found = index.search(self.corpus, query, self.results)
        except ConfigError as error:
            raise Failure("tool", str(error)) from error
        return "\n\n".join(f"[{each.document}]\n{each.text}" for each in found) or "No passage matches."

    @hooks.metric(isolated=False)
    def retrieval(self, task: Task, trace: Trace) -> dict[str, float]:
        results = [message.text for message in trace.messages if message.role == "tool"]
        passage = task.info.get("passage")
        return {"found_source": float(any(passage in result for result in results))} if isinstance(passage, str) else {}
