"""An environment as they were written up to verifiers 0.1.7."""

import verifiers as vf
from datasets import Dataset


class Guess(vf.MultiTurnEnv):
    async def is_completed(self, messages, state, **kwargs):
        return messages[-1]["content"] == state["answer"]

    async def env_response(self, messages, state, **kwargs):
        state["hints"] = state.get("hints", 0) + 1
        return [{"role": "user", "content": "Higher."}], state


def close(completion, info):
    return int([message for message in completion if message["role"] == "assistant"][-1]["content"]) / info["most"]


def hints(state):
    return state.get("hints", 0)


def load_environment():
    rows = Dataset.from_list([{"question": "Guess my number.", "answer": "4", "info": '{"most": 4}'}])
    return Guess(dataset=rows, rubric=vf.Rubric(funcs=[close, hints], weights=[1, 0]))
