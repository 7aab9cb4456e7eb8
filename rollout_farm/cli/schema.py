"""The config's JSON Schema, made from the models of the core sections and of every installed plug-in."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from rollout_farm.config.config import Config
from rollout_farm.config.taskset_run import TasksetRun
from rollout_farm.forge.step import STEPS, step_class
from rollout_farm.plugins import Group, installed, load_plugin
from rollout_farm.settings import Settings
from rollout_farm.tasksets.base import Taskset

BASES: dict[Group, str] = {
    "tasksets": "Taskset",
    "harnesses": "Harness",
    "runtimes": "Runtime",
    "programs": "Program",
    "judges": "Judge",
}


def plugins(group: Group) -> Iterator[tuple[str, type[Settings]]]:
    return ((id, load_plugin(group, id, Path())) for id in sorted(installed(group)))


def commands_sections() -> dict[str, type[Settings]]:
    """Those that one command reads, and `Config` passes over."""
    from rollout_farm.forge.optimize import Optimize

    return {f"forge.{step}": step_class(step) for step in STEPS} | {"optimize": Optimize}


def config_schema() -> dict[str, Any]:
    known = {group: dict(plugins(group)) for group in BASES}
    extra = commands_sections()
    models: list[type[Settings]] = [Config, Taskset, TasksetRun, *extra.values()]
    models += [model for group in known.values() for model in group.values()]
    references, schema = models_json_schema([(model, "validation") for model in models], schema_generator=_Generator)
    definitions = schema["$defs"]

    def definition(model: type[Settings]) -> dict[str, Any]:
        return dict(definitions[references[model, "validation"]["$ref"].rpartition("/")[2]])

    for model in (model for model in models if issubclass(model, Taskset)):
        definition(model)["properties"]["run"] = references[TasksetRun, "validation"]
    for group, models_by_id in known.items():
        # A class of the user's own has keys that we cannot know, so only the installed ids are held to theirs.
        base = definitions[BASES[group]]
        base.pop("additionalProperties", None)
        base["properties"]["id"] = {"type": "string", "examples": list(models_by_id)}
        base["allOf"] = [
            {"if": {"properties": {"id": {"const": id}}, "required": ["id"]}, "then": references[model, "validation"]}
            for id, model in models_by_id.items()
        ]
    root = definition(Config)
    steps = {step: references[extra[f"forge.{step}"], "validation"] for step in STEPS}
    root["properties"]["forge"] = {"type": "object", "properties": steps, "additionalProperties": False}
    root["properties"]["optimize"] = references[extra["optimize"], "validation"]
    root.pop("required")  # An override may give `run.output`.
    return {"$schema": GenerateJsonSchema.schema_dialect, **root, "title": "rollout_farm", "$defs": definitions}


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        made = super().model_schema(schema)
        if description := schema["cls"].__doc__:
            made["description"] = inspect.cleandoc(description)
        return made
