"""A `load_environment` environment with one task of each kind. It notes in `events` what it made and removed."""

import asyncio
import datetime
import os
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import verifiers as vf
from datasets import Dataset


def note(event):
    with Path("events").open("a") as events:
        print(event, file=events)


def rows(question, answer, **columns):
    return Dataset.from_list([{"question": question, "answer": answer, **columns}])


def correct(completion, answer, state):
    said = completion[-1]["content"] if completion else ""
    if said == "break the rubric":
        raise ValueError("the checker is broken")
    if said == "outlast the judge":
        state["asked"] = state.get("asked", 0) + 1
        if state["asked"] < 3:
            raise ConnectionRefusedError("the judge is away")
        return 1.0
    if said == "block the loop":
        time.sleep(20)
    return float(said == answer and state.get("error") is None)


def brief(completion):
    return float(len(completion) == 1)


def process():
    return os.getpid()


def on_time(due):
    return float(due == datetime.date(2030, 1, 2))


class Guess(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        if messages[-1]["content"] == "break the game":
            raise KeyError("board")
        return [{"role": "user", "content": "Higher."}]

    @vf.stop
    async def guessed(self, state):
        return bool(state["trajectory"]) and state["trajectory"][-1]["completion"][-1]["content"] == "7"


async def look_up(key: str) -> str:
    """Look a key up.

    Args:
        key: What to look up.
    """
    if key == "outage":
        raise vf.InfraError("the index is down")
    if key == "crash":
        print("out of luck", flush=True)
        os._exit(3)
    return {"colour": "teal"}[key]


class Boxes:
    """Stands in for the client of Prime's sandboxes."""

    async def create(self, request):
        note("created")
        return SimpleNamespace(id="box")

    async def wait_for_creation(self, id):
        pass

    async def execute_command(self, id, command, **options):
        if command == "hang":
            note("hanging")
            await asyncio.Future()
        if command == "vanish":
            raise ConnectionError("the sandbox is gone")
        return await asyncio.to_thread(subprocess.run, command, shell=True, capture_output=True, text=True)

    async def delete(self, id):
        note("deleted")

    def teardown(self):
        note("torn down")


class Box(vf.SandboxEnv):
    async def post_rollout(self, state):
        await asyncio.sleep(0.05)
        state["built"] = any(message["content"] == "built" for message in state["completion"])


def built(state):
    return float(state["built"] and state.get("error") is None)


def load_environment():
    sums = vf.SingleTurnEnv(
        dataset=rows("What is 2 + 2?", "4", due=datetime.date(2030, 1, 2)),
        eval_dataset=rows("What is 3 + 3?", "6"),
        system_prompt="Answer with a number.",
        rubric=vf.Rubric(funcs=[correct, brief, process, on_time], weights=[1, 0.25, 0, 0]),
    )
    guess = Guess(dataset=rows("Guess my number.", "7"), rubric=vf.Rubric(funcs=[correct]), max_turns=50)
    tools = vf.ToolEnv(
        dataset=rows("Which colour?", "teal"), tools=[look_up], stop_errors=[TypeError], rubric=vf.Rubric([correct])
    )
    box = Box(dataset=rows("Build it.", ""), rubric=vf.Rubric(funcs=[built]))
    box.sandbox_client = Boxes()
    return vf.EnvGroup([sums, guess, tools, box], env_names=["sums", "guess", "tools", "box"])
