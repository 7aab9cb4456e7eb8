"""A `load_environment` environment. It owns the loop, and we give it a client that leads to the rollout's proxy."""

# mypy: disable-error-code="import-not-found"

import asyncio
import base64
import json
import pickle
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

import openai
import verifiers as vf

from . import calls, lenient, older, watching
from .loading import refusal
from .messages import Fault, Json, plain
from .rubrics import Scorer


class Host:
    def __init__(self, name: str, args: Json, split: str | None) -> None:
        lenient.take_start_commands_as_text()
        lenient.take_tasks_as_text()
        self.env = vf.load_environment(name, **args)
        self._split = split
        if not isinstance(self.env, vf.Environment):
            raise refusal(f"its `load_environment` gave a {type(self.env).__name__}, not an Environment")
        if self.env.message_type != "chat":
            raise refusal("it asks for raw completions (message_type), and the proxy takes only messages")
        self.scorer = Scorer(self.env.rubric)
        watching.watch()
        for env in _environments(self.env) if older.IS_OLDER else ():
            older.watch(env)
        # The proxy bounds each call, and a proxy server named in the environment variables must not catch loopback.
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        self.client = _Client(api_key="none", timeout=None, http_client=http)

    def describe(self) -> Json:
        names = ("tool_defs", "oai_tools")
        has_tools = any(getattr(env, name, None) for env in _environments(self.env) for name in names)
        return {"drives_model": True, "has_tools": has_tools, "scores_groups": self.scorer.scores_groups}

    def tasks(self) -> Iterator[Json]:
        for number, row in enumerate(self._dataset()):
            prompt, answer = row["prompt"], row.get("answer")
            yield {
                "id": str(number),
                "prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else plain(prompt),
                "answer": answer if isinstance(answer, str) else None,
                "row": _pack(row),
            }

    def _dataset(self) -> Any:
        for split in [self._split] if self._split else ["train", "eval"]:
            attribute = "dataset" if split == "train" else "eval_dataset"
            if any(getattr(self.env, name, None) is not None for name in (attribute, f"{attribute}_source")):
                return getattr(self.env, f"get_{attribute}")()
        raise refusal(f"it has no {split} dataset; remove `split`")

    def episode(self, ask: Callable[..., Awaitable[Any]]) -> "Episode":
        return Episode(self, ask)

    async def close(self) -> None:
        ends = (env._teardown() for env in _environments(self.env) if hasattr(env, "_teardown"))
        await asyncio.gather(*ends, return_exceptions=True)


class _Client(openai.AsyncOpenAI):
    stopped: Callable[[], Awaitable[Any]]

    async def post(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().post(*args, **kwargs)
        except openai.BadRequestError:
            # A limit of ours is no error of the episode's, and rubrics give 0 for those. The halt is on its way.
            if await self.stopped():
                await asyncio.Future()
            raise


class Episode:
    def __init__(self, host: Host, ask: Callable[..., Awaitable[Any]]) -> None:
        self._host, self._ask = host, ask
        self._seen, self._calls = watching.Observed(), calls.CallLog()
        self._rollout: asyncio.Task[None] | None = None

    async def begin(self, row: str, system_prompt: str | None) -> None:
        self._row = _unpack(row)
        if system_prompt is not None:
            prompt = self._row["prompt"]
            prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            system = [{"role": "system", "content": system_prompt}] if system_prompt else []
            self._row["prompt"] = system + prompt[prompt[0]["role"] == "system" :]

    async def play(self, url: str, key: str, model: str) -> bool:
        """Until the last turn, and says whether the context filled up. Cancelling it halts the episode."""
        client = self._host.client.copy(base_url=f"{url}/v1", api_key=key)
        self._calls.agents_urls.add(url)
        client.stopped = lambda: self._ask("stopped")
        self._rollout = asyncio.create_task(self._run_rollout(client, model))
        try:
            while not (self._rollout.done() or self._is_complete()):
                await asyncio.wait([self._rollout], timeout=0.5)
        finally:
            self._halt()
        state = self._state() if self._rollout.done() else self._seen.state
        return bool(state.get("prompt_too_long"))

    async def clean_up(self) -> None:
        if self._rollout:
            await asyncio.wait([self._rollout])
            self._state()

    async def _run_rollout(self, client: Any, model: str) -> None:
        watching.current.set(self._seen)
        calls.current.set(self._calls)
        env = self._host.env
        if hasattr(vf, "OpenAIChatCompletionsClient"):
            client = vf.OpenAIChatCompletionsClient(client)
        try:
            if older.IS_OLDER:
                await older.rollout(env, self._row, client, model)
            else:
                rollout = env.rollout(self._row, client, model, dict(env.sampling_args))
                self._seen.state = await watching.until_halted(env, rollout)
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from None

    def _is_complete(self) -> bool:
        return self._seen.state is not None and bool(self._seen.state.get("is_completed"))

    def _halt(self) -> None:
        """Cancel the rollout, unless it is complete: it is then cleaning up, where many run their tests."""
        if self._rollout and not self._is_complete() and not self._seen.halted:
            self._seen.halted = self._rollout.cancel()

    def _state(self) -> Any:
        """The state of the finished rollout, if nothing went wrong but what the model did."""
        assert self._rollout is not None
        if self._rollout.cancelled():
            raise Fault("environment", "it was stopped before it had begun the rollout")
        self._rollout.result()
        state = self._seen.state
        if (error := state.get("error")) is not None and not _is_the_models(error):
            raise (
                Fault.of("environment", error) if isinstance(error, BaseException) else Fault("environment", str(error))
            )
        if self._seen.fault:
            raise self._seen.fault
        return state

    async def score(self) -> Json:
        state = self._state()
        calls.current.set(self._calls)
        scored = await self._host.scorer.score(state)
        log = f"stop condition: {state.get('stop_condition')}"
        if error_of_model := state.get("error"):
            log += f"\n{Fault.of('', error_of_model).message}"
        return scored | {"log": log}

    async def score_group(self, notes: list[str]) -> list[Json]:
        """This episode has no rollout of its own."""
        calls.current.set(self._calls)
        return await self._host.scorer.score_group(notes)

    async def close(self) -> list[Json]:
        self._halt()
        if self._rollout:
            await asyncio.gather(self._rollout, return_exceptions=True)
        if self._seen.state is not None and hasattr(rubric := self._host.env.rubric, "cleanup"):
            await rubric.cleanup(self._seen.state)
        return self._calls.take()


def _is_the_models(error: object) -> bool:
    """Whether the model caused the error: a bad tool call, an empty reply or a full context, and no outage."""
    if not isinstance(error, BaseException) or watching.is_infra(error):
        return False
    names = ("ToolError", "EmptyModelResponseError", "OverlongPromptError")
    return isinstance(error, tuple(getattr(vf, name) for name in names if hasattr(vf, name)))


def _environments(env: Any) -> Iterator[Any]:
    yield env
    for member in env.envs if isinstance(env, vf.EnvGroup) else ():
        yield from _environments(member)


def _pack(row: Json) -> str:
    """JSON where it can be, whose digest is the same in every run. Rows may also hold dates, bytes and images."""
    with suppress(TypeError):
        return json.dumps(row)
    return base64.b64encode(pickle.dumps(row)).decode()


def _unpack(row: str) -> Any:
    return json.loads(row) if row.startswith("{") else pickle.loads(base64.b64decode(row))
