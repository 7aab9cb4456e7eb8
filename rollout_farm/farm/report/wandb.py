"""Logs to Weights & Biases under the run's own id, so that a resumed run goes on in the same place."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rollout_farm.errors import ConfigError, install_command
from rollout_farm.farm.report.status import StatusUpdate

if TYPE_CHECKING:
    from wandb import Run

_FINISH_SECONDS = 30


def load_wandb() -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        # The folder `wandb` that it leaves behind would pass a plain `import wandb`.
        from wandb import Settings  # noqa: F401
    except ImportError as error:
        raise ConfigError(
            f"metrics.wandb_project needs the wandb package ({error}): {install_command('wandb')}"
        ) from None


class WeightsAndBiases:
    """Takes updates. It blocks on the network, and after one failure to start it does nothing.

    `past` is the summary that the command began with. `held_out_sizes` has the rollouts of a whole evaluation.
    """

    def __init__(
        self,
        project: str,
        name: str,
        manifest: Mapping[str, Any],
        past: Mapping[str, Any],
        held_out_sizes: Mapping[str, int],
        say: Callable[[str], None],
    ) -> None:
        self._project, self._name, self._manifest, self._say = project, name, manifest, say
        self._held_out_sizes = held_out_sizes
        self._run: Run | None = None
        self._tried = False
        self._steps = len(past.get("steps", ()))
        self._evaluations = {(row["version"], row["taskset"]) for row in self._whole_evaluations(past)}
        self._figures: dict[str, float] = {}

    def __call__(self, update: StatusUpdate) -> None:
        if not self._tried:
            self._tried = True
            self._run = self._start()
        if self._run is None:
            return
        try:
            for row in self._new_rows(update.status, update.summary):
                self._run.log(row)
        finally:
            if update.last:
                self._run.finish(exit_code=int(update.status["state"] == "failed"))

    def _start(self) -> "Run":
        import wandb

        settings = wandb.Settings(
            silent=True,
            console="off",
            finish_timeout=_FINISH_SECONDS,
            login_timeout=1,  # Without a key it would ask at the terminal.
            disable_git=True,
            save_code=False,
            # The driver's machine says little of a run, and to describe it W&B may ask cloud metadata addresses.
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        run = wandb.init(
            project=self._project,
            id=self._manifest["run_id"],
            resume="allow",
            reinit="create_new",
            name=os.environ.get("WANDB_NAME", self._name),
            job_type=self._manifest["command"],
            config=self._manifest["config"],
            settings=settings,
        )
        run.define_metric("step/*", step_metric="step/step")
        run.define_metric("held_out/*", step_metric="held_out/version")
        where = "disabled" if run.disabled else f"offline, in {run.settings.sync_dir}" if run.offline else run.url
        self._say(f"Weights & Biases: {where}")
        return run

    def _new_rows(self, status: Mapping[str, Any], summary: Mapping[str, Any]) -> Iterator[dict[str, float]]:
        for step in summary.get("steps", [])[self._steps :]:
            self._steps += 1
            yield _numbers("step", step)
        for row in self._whole_evaluations(summary):
            if (key := (row["version"], row["taskset"])) not in self._evaluations:
                self._evaluations.add(key)
                yield _numbers(f"held_out/{row['taskset']}", row) | {"held_out/version": row["version"]}
        figures = _numbers("run", summary) | _numbers("progress", status["progress"])
        figures |= _numbers("failed_attempts", status["failed_attempts"])
        for row in summary["results"]:
            figures |= _numbers(f"reward/{row['taskset']}", {row["harness"]: row["mean_reward"]})
        if figures != self._figures:
            self._figures = figures
            yield figures

    def _whole_evaluations(self, summary: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [row for row in summary.get("held_out", ()) if row["planned"] >= self._held_out_sizes[row["taskset"]]]


def _numbers(prefix: str, values: Mapping[str, Any]) -> dict[str, float]:
    found: dict[str, float] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            found |= _numbers(f"{prefix}/{key}", value)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            found[f"{prefix}/{key}"] = value
    return found
