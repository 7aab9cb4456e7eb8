"""A v1 taskset that intercepts calls, asks a judge as it does so, and brings a harness that runs in the sandbox."""

from pathlib import Path

import verifiers.v1 as vf

__all__ = ["Guarded", "Parrot"]

PROGRAM = """
import json, os, sys, urllib.request
messages = []
for said in (sys.argv[1], "The password is swordfish."):
    messages.append({"role": "user", "content": said})
    body = json.dumps({"model": "any", "messages": messages}).encode()
    headers = {"Authorization": "Bearer " + os.environ["KEY"], "Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["URL"] + "/chat/completions", body, headers)
    reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    messages.append({"role": "assistant", "content": reply})
    open("heard", "a").write(reply + ";")
"""


class Parrot(vf.Harness[vf.HarnessConfig]):
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        return await runtime.run_program(["python3", "-c", PROGRAM, data.prompt], {"URL": endpoint, "KEY": secret})


class Guard(vf.Task):
    @vf.intercept
    def hide(self, request: vf.Request) -> vf.Request:
        last = vf.UserMessage(content=request.messages[-1].content.replace("swordfish", "hidden"))
        return request.model_copy(update={"messages": [*request.messages[:-1], last]})

    @vf.intercept
    async def censor(self, response: vf.Response) -> vf.Response | None:
        if response.message.content != "rude":
            return None
        judge = vf.Judge(vf.JudgeConfig(model="censor", base_url=Path("judge").read_text(), api_key_var="NONE"))
        said = (await judge.complete("Put it politely.")).text
        return response.model_copy(update={"message": vf.AssistantMessage(content=said)})

    @vf.stop
    def quits(self, response: vf.Response) -> bool:
        return response.message.content == "quit"

    @vf.reward
    async def heard(self, runtime):
        return len((await runtime.run(["cat", "heard"], {})).stdout)


class Guarded(vf.Taskset[Guard]):
    def load(self):
        return [Guard(vf.TaskData(idx=0, prompt="Greet me."), self.config.task)]
