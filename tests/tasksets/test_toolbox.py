from types import SimpleNamespace

import pytest

import rollout_farm as rf
from rollout_farm.tasksets.hooks import Hooks
from tests.tasksets.test_hooks import recorder

NOTES = {"count": "How many, at most.", "item": "Its name: one word."}
GOOGLE = """Add things.

Args:
    count (int): How many,
        at most.

    item: Its name: one word.

Call it once.

Returns:
    The cart.
"""
NUMPY = """Add things.

Parameters
----------
count : int
    How many,
    at most.
item
    Its name: one word.
"""
SPHINX = """Add things.

:param int count: How many,
    at most.
:param item: Its name: one word.
:returns: The cart.
"""


@pytest.mark.parametrize(
    ("docstring", "description", "notes"),
    [
        (GOOGLE, "Add things.\n\nCall it once.\n\nReturns:\n    The cart.", NOTES),
        (NUMPY, "Add things.", NOTES),
        (SPHINX, "Add things.\n\n:returns: The cart.", NOTES),
        ("Add.\n\nParameters\n----------\ncount, item\n    Needed.", "Add.", {"count": "Needed.", "item": "Needed."}),
        ("Add things.\n\nExample:\n    add(1)", "Add things.\n\nExample:\n    add(1)", {}),
        (None, "", {}),
    ],
)
def test_the_model_is_told_all_of_a_docstring_once(docstring, description, notes):
    def add(self, count: int, item: str): ...

    add.__doc__ = docstring
    shop = type("Shop", (rf.Taskset,), {"__module__": __name__, "tasks": lambda self: [], "add": rf.tool(add)})
    [tool] = Hooks(shop()).toolbox(SimpleNamespace(state={}, **recorder())).tools
    assert tool.description == description
    properties = tool.parameters["properties"]
    assert {name: each["description"] for name, each in properties.items() if "description" in each} == notes
