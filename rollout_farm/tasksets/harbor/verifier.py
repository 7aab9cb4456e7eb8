"""Runs a task's tests and reads their reward. "Graded and wrong" is a number; "never graded" is a failure."""

import asyncio
import json
import secrets
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from pathlib import Path
from tempfile import mkdtemp

from rollout_farm.runtimes.base import Sandbox
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.harbor import artifacts
from rollout_farm.tasksets.harbor.files import upload
from rollout_farm.tasksets.harbor.plan import Grading, SandboxPlan
from rollout_farm.tasksets.harbor.readiness import as_root, grading_failure, make_ready, setup_failure
from rollout_farm.tasksets.harbor.script import PRIVATE_REWARD
from rollout_farm.tasksets.harbor.variables import HostVariables
from rollout_farm.tasksets.toolbox import clip

# Long enough for a loop that the agent left behind to show itself by writing a reward.
_WATCH_SECONDS = 0.25

# Only the verifier's user may write here, which shuts out an agent that is neither that user nor root.
_CLEAR = """
if [ "$2" = clear ]; then rm -rf /tests; fi
[ -d /logs ] || rm -f /logs
rm -rf /logs/verifier /logs/passes-*
mkdir -p /logs/verifier /tests && : >"$3" && chmod 666 "$3" || exit
chown "$1" /logs/verifier || chmod 777 /logs/verifier
"""
_ARM = """
if [ "$2" = uploaded ]; then chown -R "$1" /tests; fi
chmod +x /tests/test.sh
if [ -e /logs/verifier/reward.txt ] || [ -e /logs/verifier/reward.json ]; then echo forged; fi
"""
# The reward is read at once, and by the shell itself: that leaves other processes no time, and needs no program that
# the agent could have replaced. The trap outlasts a test script's `kill 0`.
_RUN = """
trap : HUP INT TERM
show() {
  printf '%s%s\\n' MARK "$1"
  while IFS= read -r line || [ -n "$line" ]; do printf '%s\\n' "$line"; done <"$2"
}
"""
_RUN_PRIVATELY = f"""
exec 8>/logs/verifier/MARK && rm /logs/verifier/MARK
/tests/test.sh >&2
[ -s {PRIVATE_REWARD} ] && show reward.txt {PRIVATE_REWARD}
"""
# Here any process can write the reward. One that does is likely to overwrite the zeros that we then put in its place.
_RUN_IN_THE_OPEN = """
/tests/test.sh >&2
written=
for name in reward.json reward.txt; do
  [ -f /logs/verifier/$name ] && show $name /logs/verifier/$name && echo 0 >/logs/verifier/$name &&
    written="$written $name"
done
sleep WATCH
for name in $written; do
  read -r line </logs/verifier/$name && [ "$line" != 0 ] && show forged /dev/null
done
"""
_SHOW_PASS_LOG = "[ -f /logs/passes-MARK ] && show passes /logs/passes-MARK"


@dataclass(slots=True, kw_only=True)
class Verifier:
    """Grades one stage. It may be asked to grade the same work again."""

    attempt: Attempt
    root: Path
    grading: Grading
    variables: HostVariables
    log_name: str
    scratch: Path
    last: bool
    image_has_tests: bool
    _copies: dict[str, Path] | None = None
    _collecting: list[str] = field(default_factory=list)

    async def grade(self) -> dict[str, float] | None:
        """The rewards by name. None if they are forged."""
        log: list[str] = []
        try:
            if self._copies is None:
                self._copies = await self._collect()
            if self.grading.separate:
                return await self._grade_apart(self.grading.separate, self._copies, log)
            await self.attempt.set_network(self.grading.network)
            rewards = await self._run(self.attempt.sandbox, not self.image_has_tests, log)
            if not self.last:
                await as_root(self.attempt.sandbox, "rm -rf /tests /logs/verifier/* /logs/passes-*", grading_failure)
            return rewards
        except OSError as error:
            raise grading_failure(f"the files for grading could not be copied: {error}") from error
        finally:
            if text := "\n".join([*self._collecting, *log]):
                self.attempt.logs[self.log_name] = clip(self.variables.redact(text))

    async def _collect(self) -> dict[str, Path]:
        """Keep the artifacts, and give those for a separate verifier. It is done once, as the sandbox may then end."""
        sandbox, log, declared = self.attempt.sandbox, self._collecting, self.grading.artifacts
        log.clear()
        await artifacts.run_collect_hooks(sandbox, self.grading.collect, log)
        step = self.log_name.partition("/")[2]
        if not self.grading.separate:
            await artifacts.fetch_and_keep(self.attempt, declared, step, log)
            return {}
        self.scratch.mkdir(exist_ok=True)
        copies = await artifacts.fetch(sandbox, declared, Path(mkdtemp(dir=self.scratch)), log)
        await artifacts.keep(self.attempt, declared, copies, step, log)
        return copies

    async def _grade_apart(
        self, sandbox_plan: SandboxPlan, copies: dict[str, Path], log: list[str]
    ) -> dict[str, float] | None:
        if self.last:
            await self.attempt.close_sandbox()
        spec = sandbox_plan.spec.model_copy(update={"env": self.variables.resolve(sandbox_plan.spec.env)})
        async with self.attempt.open_sandbox(spec) as sandbox:
            image_has_tests = await make_ready(sandbox, sandbox_plan, self.root, setup_failure)
            await artifacts.deliver(sandbox, copies)
            return await self._run(sandbox, not image_has_tests, log)

    async def _run(self, sandbox: Sandbox, clear_tests: bool, log: list[str]) -> dict[str, float] | None:
        grading, mark = self.grading, secrets.token_hex(8)
        pass_log = f"/logs/passes-{mark}"
        uid = (await sandbox.exec(["id", "-u"], user=grading.user, workdir="/")).stdout.strip()
        await as_root(sandbox, _CLEAR, grading_failure, uid, "clear" if clear_tests else "keep", pass_log)
        if grading.tests:
            await upload(sandbox, grading.tests, self.root, "/tests", partial(self._guard, pass_log))
        if not grading.separate:
            await asyncio.sleep(_WATCH_SECONDS)
        armed = await as_root(sandbox, _ARM, grading_failure, uid, "uploaded" if grading.tests else "bundled")
        if "forged" in armed and not grading.separate:
            log.append("A reward file appeared before the tests had started, so they were not run.")
            return None
        script = _RUN + (_RUN_PRIVATELY if grading.private_script else _RUN_IN_THE_OPEN) + _SHOW_PASS_LOG
        script = script.replace("MARK", mark).replace("WATCH", str(0 if grading.separate else _WATCH_SECONDS))
        env = self.variables.resolve(grading.env)
        result = await sandbox.exec(script, timeout=grading.timeout, user=grading.user, env=env)
        log.append(result.stderr)
        if result.timed_out:
            raise grading_failure(f"tests/test.sh did not finish in {grading.timeout:g} s")
        files = dict(part.partition("\n")[::2] for part in result.stdout.split(mark)[1:])
        if not grading.reads_json and "reward.txt" in files and files.pop("reward.json", None) is not None:
            log.append("reward.json was passed over: the tests speak only of reward.txt.")
        if "forged" in files:
            log.append("A reward file was rewritten after the tests had ended.")
            return None
        rewards = parse_rewards(files)
        full = rewards.get("reward", 0) >= 1
        if full and grading.pass_check and (why_unproven := grading.pass_check.why_unproven(files.get("passes", ""))):
            log.append(f"The reward of {rewards['reward']:g} is forged: {why_unproven}.")
            return None
        return rewards

    def _guard(self, pass_log: str, tests: Path) -> None:
        if self.grading.private_script:
            (tests / "test.sh").write_bytes(self.grading.private_script)
        if self.grading.pass_check:
            self.grading.pass_check.instrument(tests, pass_log)


def parse_rewards(files: dict[str, str]) -> dict[str, float]:
    name = "reward.json" if "reward.json" in files else "reward.txt"
    if name not in files:
        raise grading_failure("tests/test.sh wrote neither /logs/verifier/reward.txt nor reward.json")
    text = files[name].removeprefix("\ufeff").strip()
    try:
        values = json.loads(text) if name == "reward.json" else float(text)
        values = values if isinstance(values, dict) else {"reward": values}
        if values and all(isinstance(value, int | float) and isfinite(value) for value in values.values()):
            return {key: float(value) for key, value in values.items()}
    except (ValueError, OverflowError, RecursionError):
        pass
    raise grading_failure(f"{name} must hold finite numbers, but {f'holds {text!r:.100}' if text else 'is empty'}")
