"""surface.txt pins the names that the docs show, and no others.

After changing the docs or a public name: python -m tests.test_surface
A line that this removes or changes breaks users' programs, so it needs its upgrade step in CHANGELOG.md.
"""

import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol

import pytest
import typer.main

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/surface.txt"
# Users' code is handed these. Their members are promised, but not where they are defined.
HANDED = (
    "programs.base:Player",
    "store.reader:Run",
    "testing.engine:Prompt",
    "trace.access:ModelAccess",
    "trace.calls:Call",
    "trace.calls:SamplingParams",
    "trace.calls:Usage",
    "trace.messages:Tools",
    "trace.outcome:Identity",
    "trace.outcome:Outcome",
    "trace.trace:Node",
    "trainers.dataset:MicroBatches",
    "trainers.step:Step",
)
# The docs show these words, but for something else.
HOMONYMS = {
    "Assignment.cheat",
    "Assignment.env",
    "Assignment.skills",
    "Assignment.solve",
    "Attempt.stopped",
    "Attempt.waiting",
    "Call.seconds",
    "Exit.reply",
    "Failure.traceback",
    "Node.tokens",
    "Node.tools",
    "Outcome.receipt",
    "Program.agents",
    "Prompt.request",
    "TrlSource.rollouts",
}


def pages():
    """The code that each page of the user docs shows, in blocks or in backticks, and each example."""
    prose = [path for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if path.name != "architecture.md"]
    code = ["\n".join(found[1] for found in re.findall(r"(?s)(`+)(.+?)\1", path.read_text())) for path in prose]
    return code + [path.read_text() for path in ROOT.glob("examples/**/*") if path.suffix in (".py", ".toml")]


def showing(word, pages):
    return [page for page in pages if word in page and re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", page)]


def imported(pages):
    """The objects that the docs have users import, by their full names. One that does not exist raises."""
    text = "\n".join(pages)
    names = {f"rollout_farm.{name}" for name in re.findall(r"\brf\.(\w+)", text)}
    names |= set(re.findall(r"\brollout_farm(?:\.\w+)*?\.[A-Z]\w+|\brollout_farm\.trainers\.\w+\.\w+", text))
    for module, listed in re.findall(r"from (rollout_farm[\w.]*) import ([\w, ]+)", text):
        names |= {f"{module}.{name.strip()}" for name in listed.split(",")}
    for module in ("rollout_farm", "rollout_farm.testing"):
        exported = import_module(module).__all__
        names |= {f"{module}.{name}" for name in exported if showing(name, pages) or f"{name.lower()}." in text}
    for page in pages:  # As in "`Network` is in `rollout_farm.runtimes.spec`".
        for module in set(re.findall(r"(?m)^rollout_farm\.[a-z_]+\.[a-z_]+$", page)):
            classes = inspect.getmembers(resolve_name(module), inspect.isclass)
            own = [name for name, cls in classes if cls.__module__ == module and f"rollout_farm.{name}" not in names]
            names |= {f"{module}.{name}" for name in own if showing(name, [page])}
    return {name: resolve_name(name) for name in names}


def python_names(pages):
    handed = {reference.partition(":")[2]: resolve_name(f"rollout_farm.{reference}") for reference in HANDED}
    for name, thing in (imported(pages) | handed).items():
        if name not in handed:
            yield f"python {name}"
        yield from arguments(name, thing, pages)
        # A member's name may be a common word, so it counts only on a page that shows its class or an instance.
        own = [page for page in pages if re.search(rf"(?i)\b{name.rpartition('.')[2]}", page)] or pages
        ours = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("rollout_farm")]
        for member in {each for base in ours for each in (*vars(base), *inspect.get_annotations(base))}:
            if member == "__init__" and not (hasattr(thing, "__dataclass_fields__") or Protocol in thing.__bases__):
                yield from () if name in handed else arguments(name, thing.__init__, pages)
            elif not member.startswith("_") and showing(member, own) and f"{thing.__name__}.{member}" not in HOMONYMS:
                yield f"python {name}.{member}"
                yield from arguments(f"{name}.{member}", inspect.getattr_static(thing, member, None), own)


def arguments(name, function, pages):
    """Those that every call needs, and those that the docs name."""
    function, short = getattr(function, "__func__", function), name.rpartition(".")[2]
    parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    for place, each in enumerate(p for p in parameters if p.name not in ("self", "cls")):
        position = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{place}:"
        named = re.compile(rf"\b{short}\(.*\b{each.name}\b|\b{each.name}=")
        if each.default is each.empty:
            yield f"python {name}({position}{each.name})"
        elif any(map(named.search, showing(short, pages))):
            yield f"python {name}({position}{each.name}=)"


def commands(pages):
    from rollout_farm.cli import app

    for name, command in typer.main.get_command(app).commands.items():
        if own := showing(name, pages):
            yield f"command {name}"
            flags = (flag for option in command.params for flag in option.opts if flag[0] == "-")
            yield from (f"command {name} {flag}" for flag in flags if showing(flag, own))


def config_keys():
    """docs/reference.md shows them all."""
    from rollout_farm.cli.reference import _models
    from rollout_farm.cli.schema import BASES, commands_sections, plugins
    from rollout_farm.config.config import Config

    def keys(prefix, model):
        for name, field in model.model_fields.items():
            if name in model._refused:
                continue
            yield f"key {prefix}{field.alias or name}"
            for inner in _models(field.annotation):
                yield from keys(f"{prefix}{field.alias or name}.", inner)

    core = set(keys("", Config)) - {"key held_out.weight"}  # It is refused.
    yield from core
    for name, model in commands_sections().items():
        yield from keys(f"{name}.", model)
    for group in BASES:
        section = group if group in Config.model_fields else group.removesuffix("s")
        for id, model in plugins(group):
            yield f"key {section}[{id}]"
            yield from (key for key in keys(f"{section}[{id}].", model) if key.replace(f"[{id}]", "") not in core)


def columns(pages):
    from rollout_farm.store.schemas import SAMPLES, SCORES, TRACES

    for schema in (SCORES, TRACES, SAMPLES):
        table = schema.metadata[b"table"].decode()
        yield from (f"column {table}.{name}" for name in schema.names if showing(name, pages))


def routes(pages):
    from rollout_farm.plugins import installed

    for dialect in (entry.load() for entry in installed("dialects").values()):
        served = filter(None, (dialect.route, dialect.count_route, *dialect.other_routes))
        yield from (f"route {route}" for route in served if showing(route, pages))


def surface(pages):
    return {*python_names(pages), *commands(pages), *config_keys(), *columns(pages), *routes(pages)}


@pytest.mark.heavy  # It loads every trainer that the docs name, with torch.
def test_the_pinned_names_are_those_that_the_docs_show():
    pinned, shown = set(PINNED.read_text().splitlines()), surface(pages())
    assert sorted(pinned - shown) == [], "if it is meant to go, give the upgrade step in CHANGELOG.md"
    assert sorted(shown - pinned) == [], "pin it with: python -m tests.test_surface"


def test_a_name_is_pinned_only_if_a_page_shows_it():
    found = set(python_names(["rf.Sandbox", "sandbox.exec(command, timeout=5)\nrf.Task(prompt=text)"]))
    assert {line.removeprefix("python rollout_farm.") for line in found if "Sandbox" in line} == {
        "Sandbox",
        "Sandbox.exec",
        "Sandbox.exec(0:command)",
        "Sandbox.exec(timeout=)",
    }


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(surface(pages()))))
