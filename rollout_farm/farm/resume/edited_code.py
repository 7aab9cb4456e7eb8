"""What becomes of a stored run once its user has edited their code."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError
from rollout_farm.farm.resume.recheck import changes_between, has_steps, why_scores_differ
from rollout_farm.farm.resume.same_run import check_same_run, check_same_tasks, fork_refusal
from rollout_farm.farm.run_state import RunState
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.reader import open_run
from rollout_farm.trace.outcome import Outcome, every_agent

_FEW_ROLLOUTS = 256


async def why_begin_again(
    config: Config, folder: Path, manifest: Mapping[str, Any], say: Callable[[str], None]
) -> str | None:
    """None if the run at `run.output` can go on under the code as it is. Where the user should choose, it raises."""
    output = RunFolder(config.run.output)
    stored = read_manifest(output) or {}
    if not (changes := list(changes_between(stored, manifest))):
        return None
    async with Lease(output):
        run, run_state = open_run(output.uri), RunState(config, manifest["command"])
        if not (outcomes := await asyncio.to_thread(list, run.outcomes())):
            return None
        check_same_run(stored, manifest, output.uri)
        # A replay also owes again the scored rollouts that a bug has struck.
        await asyncio.to_thread(run_state.replay, output, Journal(output))
        check_same_tasks(config, run_state.task_digests, output.uri)
        earlier = (each for group in run_state.open_earlier.values() for each in group.values())
        owed = {each.identity.attempt_id: each for each in earlier if each.status == "failed"}
        kept = [each for each in outcomes if each.status != "failed" and each.identity.attempt_id not in owed]
        if not (reason := await why_scores_differ(run, kept, changes, config, folder, say)):
            return None

    # Whoever mends code that raised wants a whole run, but should choose where that costs much or a trainer has begun.
    fixing_a_bug = any(map(_shows_a_bug, owed.values())) or any(_has(each, "grader_exception") for each in kept)
    cheap = sum(each.lead for each in kept) <= max(_FEW_ROLLOUTS, len(owed))
    if fixing_a_bug and cheap and not (manifest["command"] == "serve" and has_steps(run)):
        return reason
    if "forked" in manifest:
        raise ConfigError(fork_refusal(output.uri, reason))
    raise ConfigError(
        f"cannot resume {output.uri}: {reason}. Undo the change; or add --fresh, to set the run aside and begin again; "
        "or score its traces anew with `rollout-farm rescore`; or add --keep-scores, if the stored ones are still right"
    )


async def refuse_changed_code(
    config: Config, folder: Path, manifest: Mapping[str, Any], say: Callable[[str], None]
) -> None:
    """For a `rescore` that resumes."""
    if changes := list(changes_between(read_manifest(RunFolder(config.run.output)) or {}, manifest)):
        run = open_run(config.run.output)
        kept = await asyncio.to_thread(lambda: [each for each in run.outcomes() if each.status != "failed"])
        if reason := await why_scores_differ(run, kept, changes, config, folder, say):
            raise ConfigError(f"cannot resume {run.folder.uri}: {reason}. Undo the change, or name a new --output")


def _shows_a_bug(failed: Outcome) -> bool:
    return failed.component in ("grader", "judge") or _has(failed, "tool_exception", "crash", "grader_exception")


def _has(outcome: Outcome, *kinds: str) -> bool:
    return any(mishap.kind in kinds for each in every_agent([outcome]) for mishap in each.mishaps)
