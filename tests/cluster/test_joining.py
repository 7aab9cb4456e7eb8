"""What makes it safe to join a cluster whose Ray someone else chose."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "rollout_farm"


def files_with(pattern):
    found = (file for file in PACKAGE.rglob("*.py") if re.search(pattern, file.read_text(), re.MULTILINE))
    return [str(file.relative_to(PACKAGE)) for file in found]


def test_only_the_ray_that_we_start_is_reached_into_and_never_with_a_mock():
    assert files_with(r"\bray(\.\w+)*\._|^\s*from ray\S* import .*\b_") == ["farm/ray/embedded.py"]
    assert files_with(r"^\s*(from|import) unittest") == []
