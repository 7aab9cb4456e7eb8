"""run.json and summary.json. Both are read back with the `format` that writing adds."""

import json
from collections.abc import Mapping
from typing import Any

from rollout_farm.errors import ConfigError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_record, read_record


def write_manifest(folder: RunFolder, content: Mapping[str, Any]) -> None:
    folder.put("run.json", encode_record(content, indent=2))


def read_manifest(folder: RunFolder) -> dict[str, Any] | None:
    return read_record(folder, "run.json")


def require_manifest(folder: RunFolder) -> dict[str, Any]:
    if (manifest := None if folder.local and not folder.local.is_dir() else read_manifest(folder)) is None:
        raise ConfigError(f"{folder.uri} is not a run (it has no run.json): give what `run.output` named")
    return manifest


def label_of(taskset: Mapping[str, Any]) -> str:
    """What a run calls the taskset of a config section, without loading its code."""
    if taskset.get("id") == "verifiers":
        return str(taskset.get("name") or str(taskset.get("env")).rpartition("/")[2].partition("@")[0])
    return str(taskset.get("name") or str(taskset.get("id")).rpartition(":")[2])


def own_settings(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    """By taskset: what a stored config's `[tasksets.run]` tables say for `key`."""
    tables = ((label_of(section), section.get("run")) for section in config.get("tasksets", ()))
    return {label: own[key] for label, own in tables if isinstance(own, dict) and own.get(key) is not None}


def shard_metadata(manifest: Mapping[str, Any]) -> dict[str, str]:
    """What each shard says of how its tokens and advantages were made. It leaves out what may differ within a step."""
    config = manifest["config"]
    metadata = {
        **manifest.get("fingerprint", {}),
        "model": (config.get("model") or {}).get("name", ""),
        "logprobs": "processed",
        "sampling": json.dumps(config.get("sampling") or {"temperature": 1.0}, separators=(",", ":")),
        "advantage_estimator": config["advantages"]["estimator"].rpartition("/")[2],
    }
    for key, section in (("sampling", "sampling"), ("advantage_estimator", "advantages")):
        if own_settings(config, section) or section in manifest.get("changed", ()):
            del metadata[key]
    return metadata


def write_summary(folder: RunFolder, content: Mapping[str, Any]) -> None:
    folder.put("summary.json", encode_record(content, indent=2))


def read_summary(folder: RunFolder) -> dict[str, Any] | None:
    return read_record(folder, "summary.json")
