"""A sum in a sandbox that takes some CPU-seconds to set up. `verifiers_set_up_task.py` is the same for the peer."""

import asyncio

import rollout_farm as rf

PROMPT, ANSWER = "What is 123456 + 654321?", "777777"
RECEIPT = "/project/receipt"
# It writes and compiles 1,000 modules, and then computes until its time is up. The receipt tells set-ups apart.
SET_UP = f"""
import compileall, hashlib, pathlib, sys, time, uuid
for number in range(1000):
    path = pathlib.Path(f"/project/package_{{number // 50}}/module_{{number}}.py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"def f{{n}}(x):\\n    return x * {{n}} + {{number}}\\n" for n in range(50)))
compileall.compile_dir("/project", quiet=1)
while time.process_time() < float(sys.argv[1]):
    hashlib.sha256(bytes(1 << 20))
pathlib.Path("{RECEIPT}").write_text(f"{{uuid.uuid4().hex}} {{time.process_time()}}")
"""


class SetUpTask(rf.Taskset):
    seconds: float

    def tasks(self) -> list[rf.Task]:
        return [rf.Task(id="sum", prompt=PROMPT, answer=ANSWER)]

    @rf.shared_setup
    async def build(self, sandbox: rf.Sandbox) -> None:
        await sandbox.exec(["python3", "-c", SET_UP, str(self.seconds)], timeout=None)

    @rf.reward(isolated=False)
    async def correct(self, task: rf.Task, trace: rf.Trace) -> bool:
        await asyncio.sleep(2)  # A process that dies with its container takes its children's CPU times along.
        return trace.last_reply.strip() == task.answer
