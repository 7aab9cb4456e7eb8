"""A chat template, run in Jinja's sandbox with what transformers gives it."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rollout_farm.errors import describe

TODAY = datetime(2026, 1, 1)
"""The date that templates see, so that every process of a run, and a resumed run, gives the same prompt."""

TemplateTurn = dict[str, Any]
"""A message as templates take it."""


class TemplateRefusal(Exception):
    """The template does not compile, or raised on this conversation."""


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _tojson
        environment.globals.update(raise_exception=_raise_exception, strftime_now=TODAY.strftime)
        try:
            self._compiled = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateRefusal(f"line {error.lineno}: {error.message}") from None
        self.source = source
        self.variables = {"documents": None, **variables}

    @cached_property
    def names(self) -> set[str]:
        """The variables that it reads."""
        return jinja2.meta.find_undeclared_variables(self._compiled.environment.parse(self.source))

    def with_variables(self, more: Mapping[str, Any]) -> "Template":
        other = copy.copy(self)
        other.variables = {**more, **self.variables}
        return other

    def render(self, turns: Sequence[TemplateTurn], tools: Sequence[Any] = (), *, opener: bool = True) -> str:
        try:
            return self._compiled.render(
                self.variables, messages=turns, tools=list(tools) or None, add_generation_prompt=opener
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateRefusal(describe(error)) from None


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` tells transformers which text is the model's, and prints nothing of its own."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    # Escaped here so that our marks are not.
    return re.sub("[^\0-~\udc00-\udc03]+", lambda match: json.dumps(match[0])[1:-1], text) if ensure_ascii else text
