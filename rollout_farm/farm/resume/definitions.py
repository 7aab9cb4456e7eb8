"""Splits source files into definitions, and follows which of them use which.

It goes by names alone, so it may find a use that is none. Comments, layout and Python's version make no difference.
"""

import ast
import copy
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import xxhash

from rollout_farm.farm.resume.modules import Module

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Code that has one of these may use a definition without naming it.
_DYNAMIC = {"getattr", "globals", "vars", "eval", "exec", "getmembers", "__dict__", "__subclasses__"}
# Their attributes are ours, so `task.answer` is no use of a reward called `answer`.
_OURS = {"rf", "rollout_farm", "task", "trace"}


@dataclass(eq=False, slots=True)
class Definition:
    file: str
    name: str
    """Empty for a statement that defines nothing, and just runs."""
    node: ast.stmt
    owner: "Definition | None" = None
    """The class of a method."""
    members: list["Definition"] = field(default_factory=list)


class Definitions:
    def __init__(self, trees: Mapping[Module, ast.Module], tools: Collection[str]) -> None:
        """Of functions, only `tools` have docstrings that count, as the model reads them."""
        self._tools = tools
        self.all = [each for module, tree in trees.items() for node in tree.body for each in _split(module.name, node)]
        self._named: defaultdict[str, list[Definition]] = defaultdict(list)
        for each in self.all:
            self._named[each.name].append(each)
        self._star_files = {each.file for each in self._named["*"]}

    def named(self, file: str, name: str) -> list[Definition]:
        return [each for each in self._named[name] if each.file == file and not each.owner]

    def run_on_import(self) -> list[Definition]:
        """Bare statements, and what a decorator of the user's own may register somewhere."""
        own = {each.name for each in self.all if not isinstance(each.node, ast.Import | ast.ImportFrom)} - _OURS

        def registered(each: Definition) -> bool:
            nodes = (node for decorator in getattr(each.node, "decorator_list", ()) for node in ast.walk(decorator))
            return not each.owner and any(isinstance(node, ast.Name) and node.id in own for node in nodes)

        return [each for each in self.all if (each.name in ("", "*") or registered(each)) and not _is_main(each.node)]

    def used_by(self, first: Iterable[Definition], optional: Collection[Definition] = ()) -> set[Definition]:
        """`first` and all that they use. A class uses all its methods, but for `optional` ones that nothing names."""
        found, queue = set(), list(first)
        while queue:
            if (each := queue.pop()) not in found:
                found.add(each)
                queue += [*self._mentioned(each), *(member for member in each.members if member not in optional)]
        return found

    def _mentioned(self, user: Definition) -> Iterator[Definition]:
        for node in ast.walk(user.node):
            match node:
                case ast.Name(id=name):
                    near = (e for e in self._named[name] if e.file == user.file or user.file in self._star_files)
                    yield from (each for each in near if each.owner in (None, user))
                case ast.alias(name=name):
                    yield from (each for each in self._named[name] if _can_be_imported(each, user))
                case ast.Attribute(value=value, attr=name) if getattr(value, "id", None) not in _OURS:
                    yield from self._named[name]

    def digest(self, definitions: Collection[Definition], file: str) -> str:
        """Of those in `file`. The order counts only among those of one name."""
        chosen = [each for each in self.all if each.file == file and each in definitions]
        chosen.sort(key=lambda each: (each.owner.name if each.owner else "", each.name))
        texts = [(each.owner and each.owner.name, self._plain(each.node)) for each in chosen]
        return xxhash.xxh3_64_hexdigest(ascii(texts).encode())

    def _plain(self, node: object) -> object:
        """Unlike `ast.dump`, without the empty fields that each version of Python adds to."""
        if isinstance(node, list):
            return [self._plain(item) for item in node if not _is_text(item)]
        if not isinstance(node, ast.AST):
            return node
        fields = {key: self._plain(value) for key, value in ast.iter_fields(node) if key != "kind"}
        if isinstance(node, _FUNCTIONS) and node.name in self._tools:
            fields["docstring"] = inspect.cleandoc(ast.get_docstring(node) or "").split()
        return type(node).__name__, sorted((key, value) for key, value in fields.items() if value not in (None, []))


def is_dynamic(definitions: Iterable[Definition]) -> bool:
    nodes = (node for each in definitions for node in ast.walk(each.node))
    return any(getattr(node, "id", None) in _DYNAMIC or getattr(node, "attr", None) in _DYNAMIC for node in nodes)


def _split(file: str, node: ast.stmt) -> Iterator[Definition]:
    match node:
        case ast.Import() | ast.ImportFrom():
            for alias in node.names:
                single = copy.copy(node)
                single.names = [alias]
                yield Definition(file, alias.asname or alias.name.partition(".")[0], single)
        case ast.ClassDef():
            rest = copy.copy(node)
            rest.body = [item for item in node.body if not isinstance(item, _FUNCTIONS)]
            cls = Definition(file, node.name, rest)
            cls.members = [Definition(file, item.name, item, cls) for item in node.body if isinstance(item, _FUNCTIONS)]
            yield from (cls, *cls.members)
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            yield Definition(file, name, node)
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)) if name != "_":
            yield Definition(file, name, node)
        case _ if not _is_text(node):
            yield Definition(file, "", node)


def _can_be_imported(definition: Definition, importer: Definition) -> bool:
    """Two files that both `import re` do not use each other by that."""
    return not (definition.owner or definition.file == importer.file or isinstance(definition.node, ast.Import))


def _is_text(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_main(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"
