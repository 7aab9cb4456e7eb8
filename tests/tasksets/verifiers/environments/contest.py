"""A `load_environment` environment with a reward of whole groups, and judges with clients of their own."""

import asyncio
from pathlib import Path

import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI, OpenAI


def client(kind):
    return kind(base_url=Path("judge").read_text(), api_key="the judge's key")


def asking(text, model):
    return {"model": model, "messages": [{"role": "user", "content": text}]}


class Contest(vf.SingleTurnEnv):
    async def setup_state(self, state):
        state["lock"], state["prize"] = client(OpenAI), 2  # The first cannot be pickled.
        return state


async def liked(completion):
    def ask():
        return client(OpenAI).chat.completions.create(**asking(completion[-1]["content"], "critic"))

    return len((await asyncio.get_running_loop().run_in_executor(None, ask)).choices[0].message.content) / 100


async def shortest(completions, states) -> list[float]:
    texts = [completion[-1]["content"] for completion in completions]
    if "break the group" in texts:
        raise ValueError("the jury is hung")
    async for _ in await client(AsyncOpenAI).chat.completions.create(**asking("Who won?", "jury"), stream=True):
        pass
    return [state["prize"] * (len(text) == min(map(len, texts))) for text, state in zip(texts, states, strict=True)]


def load_environment():
    rows = Dataset.from_list([{"question": "Be brief.", "answer": ""}])
    return Contest(dataset=rows, rubric=vf.Rubric(funcs=[liked, shortest], weights=[1, 0.5]))
