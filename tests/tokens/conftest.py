import pytest

from tests.tokens.real_templates import stand_in


@pytest.fixture(scope="session")
def templated(tmp_path_factory):
    """`templated("qwen3", reasoning="strip")` is a model with that real template."""
    models = {}

    def get(name, **options):
        key = (name, repr(options))
        if key not in models:
            models[key] = stand_in(name, tmp_path_factory.mktemp(name), **options)
        return models[key]

    return get
