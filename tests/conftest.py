from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.fixtures")  # Some import others before pytest does.
pytest_plugins = [f"tests.fixtures.{file.stem}" for file in sorted((Path(__file__).parent / "fixtures").glob("*.py"))]


def pytest_collection_modifyitems(items):
    """The example trainer needs about 10 GB, so it runs before the servers that other tests share have started."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/trainers/test_example.py"))
