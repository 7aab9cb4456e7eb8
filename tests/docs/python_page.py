"""Fills in the parts of docs/python.md that come from the code: python -m tests.docs.python_page

A part starts with `<!-- module:Name member ... -->`, which lists the members to show, and ends with `<!-- end -->`.
"""

import ast
import inspect
import re
from importlib import import_module
from itertools import zip_longest

from tests.docs.page import DOCS

PAGE = DOCS / "python.md"
PART = re.compile(r"^(<!-- ([\w.]+):(\w+)([\w\s]*?) -->\n).*?^<!-- end -->", re.MULTILINE | re.DOTALL)
UNPROMISED = {"network", "mcp_servers", "skills"}
"""Arguments of `run_agent` that serve the built-in tasksets."""


def filled(page):
    return PART.sub(lambda part: f"{part[1]}{describe(part[2], part[3], part[4].split())}\n<!-- end -->", page)


def definition(module, name):
    """The last of that name, which comes after any overloads."""
    loaded = import_module(f"rollout_farm.{module}")
    source = inspect.getsource(loaded)
    found = [node for node in ast.parse(source).body if getattr(node, "name", None) == name][-1]
    for node in ast.walk(found):
        if isinstance(node, ast.arguments):
            node.kw_defaults = [each and as_written(each, source, loaded) for each in node.kw_defaults]
    return found


def as_written(default, source, module):
    """`ast.unparse` would turn 0o644 into 420, and a reader does not know the module's constants."""
    text = (
        repr(getattr(module, default.id)) if isinstance(default, ast.Name) else ast.get_source_segment(source, default)
    )
    return ast.Name(text)


def members(cls):
    """By name: the statement that defines each, and its docstring."""
    found = {}
    for node, after in zip_longest(cls.body, cls.body[1:]):
        if isinstance(node, ast.AnnAssign):
            found[node.target.id] = node, after.value.value if isinstance(after, ast.Expr) else None
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found[node.name] = node, ast.get_docstring(node)
    return found


def describe(module, name, shown):
    node = definition(module, name)
    if not isinstance(node, ast.ClassDef):
        del node.args.posonlyargs[:], node.args.defaults[:]  # The function that it decorates.
        options = f"({arguments(node)})" if node.args.kwonlyargs else ""
        return f"- `@rf.{name}{options}`<br>\n  {prose(name, ast.get_docstring(node))}"

    rows, methods = [], []
    for member in shown:
        statement, docstring = members(node)[member]
        text = prose(f"{name}.{member}", docstring)
        if isinstance(statement, ast.AnnAssign):
            rows.append(row(member, statement.annotation, default(statement.value), text))
        elif "property" in decorators(statement):
            rows.append(row(member, statement.returns, "", text))
        else:
            methods.append(f"- {call(name, statement)}<br>\n  {text}")
    table = ["| Attribute | Type | Meaning |", "|---|---|---|", *rows] if rows else []
    parts = [prose(name, ast.get_docstring(node)), "\n".join(table), "\n".join(methods)]
    return "\n\n".join(filter(None, parts))


def prose(name, docstring):
    assert docstring, f"{name} is on the page, so it needs a docstring"
    return " ".join(docstring.split())


def decorators(function):
    return [ast.unparse(each) for each in function.decorator_list]


def default(value):
    """As code, or empty where it is None or there is nothing to see."""
    if isinstance(value, ast.Call):  # Field(False, exclude=True)
        value = value.args[0] if value.args else None
    text = ast.unparse(value) if value else ""
    return "" if text in ("None", "()", "[]", "''") else text


def row(name, annotation, value, text):
    kind = ast.unparse(annotation).replace("PositiveFloat", "float").replace("PositiveInt", "int")
    cells = [f"`{name}`", f"`{kind} = {value}`" if value else f"`{kind}`", text]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def arguments(function):
    if function.name == "run_agent":
        pairs = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
        kept = [(each, value) for each, value in pairs if each.arg not in UNPROMISED]
        function.args.kwonlyargs, function.args.kw_defaults = map(list, zip(*kept, strict=True))
    for each in ast.walk(function.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    return re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args))


def call(owner, function):
    """The way that a caller writes it, and what it gives."""
    gives = ast.unparse(function.returns).strip("'").replace("Self", owner)
    subject = owner if "classmethod" in decorators(function) else owner.lower()
    text = f"{subject}.{function.name}({arguments(function)})"
    if entered := re.fullmatch(r"AbstractAsyncContextManager\[(.*)\]", gives):
        text, gives = f"async with {text}", entered[1]
    elif isinstance(function, ast.AsyncFunctionDef):
        text = f"await {text}"
    return f"`{text}`" if gives in ("None", "object") else f"`{text}` gives `{gives}`"


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
