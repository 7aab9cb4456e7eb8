"""The files of a package beside the config that affect a run, although no import statement names them."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath

import xxhash

from rollout_farm.farm.resume.definitions import Definition
from rollout_farm.farm.resume.modules import Module, with_imports

_LARGEST_HASHED = 16 << 20
"""Of a larger data file, only the size is compared."""


def source_trees(entered: list[Module], folder: Path) -> dict[Module, ast.Module]:
    """`entered` and all that they import. That includes the `__init__.py` of each package around them.

    Where a module's name is computed, as in `import_module(f".{name}", ...)`, every module of the package counts.
    """
    packaged = [module for module in entered if _package_of(module, folder)]
    around = [
        Module((parent / "__init__.py").as_posix(), module.root / parent / "__init__.py")
        for module in packaged
        for parent in PurePath(module.name).parents[:-1]
    ]
    trees = with_imports([*entered, *around])
    if packaged and any(_imports_by_name(tree) for tree in trees.values()):
        trees = with_imports([*trees, *(file for file in _files(trees, folder) if file.path.suffix == ".py")])
    return trees


def data_files(trees: Mapping[Module, ast.Module], folder: Path) -> list[Module]:
    """What the packages of these modules hold besides Python, such as prompts."""
    return [file for file in _files(trees, folder) if file.path.suffix != ".py"]


def named_by(definitions: Iterable[Definition], files: list[Module]) -> dict[str, str]:
    """A digest of each of `files` whose name, or whose folder's name, ends a string in `definitions`."""
    nodes = (node for each in definitions for node in ast.walk(each.node)) if files else ()
    names = {PurePath(str(node.value)).name for node in nodes if isinstance(node, ast.Constant)}
    return {file.name: _digest(file.path) for file in files if names.intersection(file.name.split("/")[1:])}


def _package_of(module: Module, folder: Path) -> Path | None:
    is_own = "/" in module.name and module.path.is_relative_to(folder) and "site-packages" not in module.path.parts
    return module.root / module.name.partition("/")[0] if is_own else None


def _files(modules: Iterable[Module], folder: Path) -> Iterator[Module]:
    for package in sorted({found for module in modules if (found := _package_of(module, folder))}):
        for path in sorted(package.rglob("*")):
            name = path.relative_to(package.parent)
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
                yield Module(name.as_posix(), path)


def _imports_by_name(tree: ast.Module) -> bool:
    used = (getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree))
    return not {"import_module", "__import__"}.isdisjoint(used)


def _digest(file: Path) -> str:
    size = file.stat().st_size
    return f"{size} bytes" if size > _LARGEST_HASHED else xxhash.xxh3_64_hexdigest(file.read_bytes())
