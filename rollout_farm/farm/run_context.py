"""What every actor is told of its run, and how each node proves that it sees the run's output."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_record, read_record

_JOB_FOLDER = "working_dir_files"
"""Ray unpacks a job's working folder under a folder of this name, on each node, and deletes it later."""
_NONCE_FILE = "lease/witness.json"


def on_cluster() -> bool:
    return bool(os.environ.get("RAY_ADDRESS"))


def refuse_throwaway_output(output: RunFolder) -> None:
    if output.local and _JOB_FOLDER in output.local.parts:
        raise ConfigError(
            "run.output is inside the job's working folder, which each node has its own copy of and Ray deletes; "
            "give an absolute path on a shared file system, or an s3:// or gs:// URI"
        )


def check_output(output: RunFolder) -> None:
    refuse_throwaway_output(output)
    for place in (output.local, *output.local.parents) if output.local else ():
        if place.exists() and not place.is_dir():
            raise ConfigError(f"run.output must be a folder, but {place} is a file")


@dataclass(frozen=True, slots=True)
class RunContext:
    run_id: str
    source: Source
    output: RunFolder
    nonce: str
    trains: bool = True
    """False for an `eval`, which makes no samples."""
    logs_turns: bool = False
    """Whether proxies make each turn durable, for a driver that has a `Recovery`."""

    @classmethod
    def issue(cls, run_id: str, source: Source, output: RunFolder, trains: bool = True) -> "RunContext":
        nonce = uuid.uuid4().hex
        output.put(_NONCE_FILE, encode_record({"nonce": nonce}))
        # Every worker of a job starts in its own copy of the job's folder. Ours may have lost its path by now, as a
        # node that shares our disk replaces it with its copy.
        if _JOB_FOLDER in (parts := source.folder.parts):
            source = Source(source.values, Path(*parts[parts.index(_JOB_FOLDER) + 2 :]))
        return cls(run_id, source, output, nonce, trains)

    @property
    def folder(self) -> Path:
        return self.source.folder.absolute()

    def config(self) -> Config:
        return Config.load(self.source)

    def check_shared(self, node: str) -> None:
        """Prove that this node reads what the driver wrote, and can write there too."""
        if (read_record(self.output, _NONCE_FILE) or {}).get("nonce") != self.nonce:
            raise ConfigError(
                f"the node {node} does not see the driver's {self.output.uri}; "
                "run.output must be on a file system that all nodes share, or in S3 or GCS"
            )
        path = f"lease/{uuid.uuid4().hex}.probe"
        self.output.put(path, b"")
        self.output.delete(path)
