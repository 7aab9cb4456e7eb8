"""Finds the user's own source files by reading imports. It runs none of them."""

import ast
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

# The nearest come first. A whole library that is installed from its source would take many seconds.
_MOST_FILES = 200
_INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    """Such as "shop/prices.py": the same on every machine."""
    path: Path

    @property
    def root(self) -> Path:
        """The folder that its name starts from."""
        return self.path.parents[self.name.count("/")]


def find_modules(dotted: str, beside: Path | None = None) -> list[Module]:
    """The files that importing `dotted` would run, outermost first."""
    parts = dotted.split(".")
    if parts[0] == "rollout_farm" or parts[0] in sys.stdlib_module_names:
        return []
    try:
        spec = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):
        spec = None
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    roots = [Path(place).parent.resolve() for place in places if place] + ([beside] if beside else [])
    stems = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
    names = [name for stem in stems for name in (f"{stem}/__init__.py", f"{stem}.py")]
    found = ([Module(name, root / name) for name in names if (root / name).is_file()] for root in roots)
    return next(filter(None, found), [])


def with_imports(first: Iterable[Module]) -> dict[Module, ast.Module]:
    """`first` and all that they import, but for installed packages other than their own."""
    queue = list(dict.fromkeys(first))
    packages = {module.name.partition("/")[0] for module in queue}
    trees = {}
    for module in queue:
        trees[module] = tree = _parse(module.path)
        for dotted in dict.fromkeys(_imported(module, tree)):
            for found in find_modules(dotted, module.root):
                own = found.name.partition("/")[0] in packages or not _INSTALLED & {*found.path.parts}
                if own and found not in queue and len(queue) < _MOST_FILES:
                    queue.append(found)
    return trees


def _parse(path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Whoever imports it will say so.
        return ast.Module([], [])


def _imported(module: Module, tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=source, names=names, level=level):
                package = module.name.split("/")[:-level] if level else []
                yield from (".".join(filter(None, (*package, source, alias.name))) for alias in names)
            case ast.Call(func=ast.Name("import_module") | ast.Attribute(attr="import_module"), args=[first, *_]):
                if isinstance(first, ast.Constant) and isinstance(first.value, str):
                    yield first.value
