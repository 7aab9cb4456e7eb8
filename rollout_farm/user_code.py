"""Imports the user's files and packages from beside the config, without installing them.

A module's name never depends on where the config's folder is, since pickled tasks must find their class on nodes that
keep the folder elsewhere. A module of a package has its dotted name. A single file is named by its content.
"""

import ast
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

import xxhash

from rollout_farm.errors import ConfigError

_roots: dict[Path, Path] = {}
"""The folders that we have put on `sys.path`, each with the folder of the config that needed it."""


def import_source(source: str, folder: Path) -> ModuleType:
    """`source` is "file.py", "package/module.py" or "package.module". `folder` is the config's."""
    folder = folder.resolve()
    if not source.endswith(".py"):
        if file := _file_of(source, folder) or _file_of(source.partition(".")[0], folder):
            _prepare(source, file, folder, folder)
        return importlib.import_module(source)
    file = (folder / source).resolve()
    if not file.is_file():
        raise ConfigError(f"{file} does not exist")
    root = import_root(file, folder)
    if root == file.parent:
        _prepare("", file, root, folder)
        return _load_file(file)
    dotted = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    _prepare(dotted, file, root, folder)
    return importlib.import_module(dotted)


def import_root(file: Path, folder: Path) -> Path:
    """The folder that holds the outermost package around `file`, or else the file itself. Both paths are resolved.

    The config's own folder is never taken for a package, as a job's copy of it has another name.
    """
    root = file.parent
    while root != folder and (root / "__init__.py").is_file() and "." not in root.name + file.stem:
        root = root.parent
    return root


def _prepare(dotted: str, file: Path, root: Path, folder: Path) -> None:
    """Make sure that importing `dotted`, and whatever `file` imports from `root`, gives the user's own files."""
    if str(root) not in sys.path:
        _put_on_path(root)
        _roots[root] = folder
        importlib.invalidate_caches()
    for name in sorted({dotted.partition(".")[0], *_own_imports(file, root)} - {""}):
        _claim(name, root, folder)


def _claim(name: str, root: Path, folder: Path) -> None:
    """Raises ConfigError if `import name` gives something other than the module or package in `root`."""
    spec = importlib.util.find_spec(name)
    found = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]] if spec else []
    if not found or any(place.is_absolute() and place.parent.resolve() == root for place in found):
        return
    other = found[0].parent
    if _roots.get(other, folder) == folder:
        raise ConfigError(
            f"{name!r} in {root} has the name of {found[0]}, which Python imports in its place; "
            "rename yours, or uninstall the other if it is a copy"
        )
    # It belongs to a config that this process loaded earlier, as a notebook or a test suite does.
    for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
        del sys.modules[loaded]
    sys.path.remove(str(root))
    _put_on_path(root)


def _put_on_path(root: Path) -> None:
    """After the installed packages, which the user's files must not hide from us, and before other configs' folders."""
    others = [at for at, entry in enumerate(sys.path) if Path(entry) in _roots]
    sys.path.insert(min(others, default=len(sys.path)), str(root))


@cache
def _own_imports(file: Path, root: Path) -> frozenset[str]:
    """The top-level names in `root` that `file` imports, itself or through others there.

    `import math` means the standard library, and a file that imports its own name means the installed package.
    """
    names, files = set(), [file]
    for each in files:
        for dotted in _imports(each, root):
            name, found = dotted.partition(".")[0], _file_of(dotted, root)
            if found and name not in sys.stdlib_module_names and found not in files:
                names.add(name)
                files.append(found)
    return frozenset(names)


def _imports(file: Path, root: Path) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # Importing it will say so.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(root).parts[: -node.level] if node.level else ()
            source = ".".join(filter(None, (*package, node.module)))
            yield from (source, *(f"{source}.{alias.name}" for alias in node.names)) if source else ()


def _file_of(dotted: str, root: Path) -> Path | None:
    stem = dotted.replace(".", "/").strip("/")
    return next((file for file in (root / stem / "__init__.py", root / f"{stem}.py") if file.is_file()), None)


@cache
def _load_file(path: Path) -> ModuleType:
    name = f"_rollout_farm_{path.stem.replace('.', '_')}_{xxhash.xxh3_64_hexdigest(path.read_bytes())}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
