"""A model plays the person who asked, and answers the solver until it is content."""

import json

from pydantic import PositiveInt

from rollout_farm.errors import Unexplained
from rollout_farm.harnesses.chat import Chat
from rollout_farm.programs.base import Agent, Program, Team

DONE = "[DONE]"
_PROMPT = f"""You play a person who has asked an assistant for help. The first message is JSON: `request` is what you \
asked, `private` is what you know and have not said, and `assistant` is the reply. Each later message is the \
assistant's next reply. Answer briefly, as that person would. Give a private detail only when you are asked for it, \
and do not do the work yourself. When you need nothing more, end your message with {DONE}"""


class SimulatedUser(Program):
    solver: Agent = Agent()
    """The agent that does the task."""
    user: Agent = Agent(harness=Chat(id="chat"), system_prompt=_PROMPT, trainable=False)
    """The agent that plays the user. By default it runs under `chat`, and is not trained."""
    private: str = "user"
    """Under this key of a task's `info` is what only the user knows."""
    max_replies: PositiveInt = 8
    """The user may speak this many times after the task's own prompt."""

    async def run(self, team: Team) -> None:
        solver, user = await team.solver("solver", self.solver), await team.join("user", self.user)
        prompt, replies = team.task.prompt, 0
        request = prompt if isinstance(prompt, str) else "\n\n".join(m.text for m in prompt if m.role == "user")
        opening = {"request": request, "private": team.task.info.get(self.private)}

        async def answer(reply: str) -> str | None:
            nonlocal replies
            if (replies := replies + 1) > self.max_replies:
                return None
            heard = json.dumps(opening | {"assistant": reply}, ensure_ascii=False, default=str)
            said = (await user.say(heard if replies == 1 else reply or "(nothing)")).strip()
            if user.stop != "done" or not said:
                # The solver must not be graded on a conversation that its partner could not hold.
                raise Unexplained("program", f"the simulated user gave no reply ({user.stop})")
            return None if said.endswith(DONE) else said

        await solver.solve(answer)
