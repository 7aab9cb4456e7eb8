"""GEPA's search, which blocks, over evaluations and reflections, which are runs."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rollout_farm.errors import ConfigError, install_command
from rollout_farm.forge.item_taskset import ItemTaskset
from rollout_farm.judges.asking import ask, fields
from rollout_farm.judges.transcript import Exhibit
from rollout_farm.tasksets.base import Attempt

T = TypeVar("T")
Row = dict[str, Any]
_REFLECT = (
    "Write a better system prompt for such tasks. Keep what worked, and add the rules, facts and forms of answer that "
    "would have earned a higher reward. It will be used on other tasks, so do not copy these answers. Reply so:\n"
    "Prompt: <the whole new system prompt>"
)


class Reflection(ItemTaskset):
    writer: str | None
    max_tokens: int

    def model_names(self) -> Collection[str | None]:
        return {self.writer}

    async def make(self, item: Row, attempt: Attempt, metrics: dict[str, float]) -> Any:
        exhibits = [Exhibit.of_text("The system prompt now", item["prompt"])]
        exhibits += [Exhibit.of_text(f"Rollout {at}", text) for at, text in enumerate(item["rollouts"], 1)]
        async with attempt.consult("writer", self.writer) as access:
            said = await ask(
                access,
                "You improve the system prompt of an assistant.",
                exhibits,
                _REFLECT,
                lambda reply: fields(reply, "Prompt")["Prompt"],
                labels=("Prompt",),
                max_tokens=self.max_tokens,
            )
        return said.value


@dataclass(frozen=True, slots=True)
class TaskResult:
    """How one prompt did on one task."""

    score: float
    feedback: str
    """Its worst rollout and how that was graded, for the writer."""


Evaluate = Callable[[str, Sequence[str]], Coroutine[Any, Any, list[TaskResult]]]
Reflect = Callable[[str, Sequence[str]], Coroutine[Any, Any, str]]


class _Escape(BaseException):
    """Carries an error through GEPA, which would take a failed reflection for a barren one and go on."""


class _Adapter:
    def __init__(self, evaluate: Evaluate, reflect: Reflect) -> None:
        self._evaluate, self._reflect, self._loop = evaluate, reflect, asyncio.get_running_loop()

    def evaluate(self, batch: list[str], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        from gepa.core.adapter import EvaluationBatch

        results = self._await(self._evaluate(candidate["system_prompt"], batch))
        return EvaluationBatch(list(batch), [result.score for result in results], results if capture_traces else None)

    def make_reflective_dataset(self, candidate: dict[str, str], eval_batch: Any, components: list[str]) -> Row:
        return {"system_prompt": [{"account": result.feedback} for result in eval_batch.trajectories]}

    def propose_new_texts(self, candidate: dict[str, str], dataset: Mapping[str, Any], components: list[str]) -> Row:
        feedback = [record["account"] for record in dataset["system_prompt"]]
        return {"system_prompt": self._await(self._reflect(candidate["system_prompt"], feedback))}

    def log(self, message: str) -> None:
        """GEPA's log repeats whole prompts. The runs hold all of that."""

    def _await(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except Exception as error:
            raise _Escape(error) from None


def searcher() -> Callable[..., Awaitable[None]]:
    """Raises ConfigError without the package, so call it before any work."""
    try:
        from gepa.api import optimize
    except ImportError:
        raise ConfigError(f"`optimize` needs the gepa package: {install_command('optimize')}") from None

    async def search(prompt: str, evaluate: Evaluate, reflect: Reflect, **options: Any) -> None:
        adapter: Any = _Adapter(evaluate, reflect)

        def run() -> Exception | None:
            try:
                optimize({"system_prompt": prompt}, adapter=adapter, logger=adapter, **options)
            except _Escape as escape:
                error: Exception = escape.args[0]
                return error
            return None

        if error := await asyncio.to_thread(run):
            raise error

    return search
