import json

import pytest

from benchmarks.__main__ import main


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("measure", "count"), [("start_up", 2), ("edit_loop", 1), ("reading", 4), ("memory", 1), ("first_call", 3)]
)
def test_the_measure_does_its_work_and_gives_its_figures(measure, count, tmp_path):
    assert main([measure, "--quick", "--no-peer", "--out", str(tmp_path)]) == 0
    figures = json.loads((tmp_path / f"{measure}.json").read_text())["figures"]
    assert len(figures) == count
    assert all(figure["ours"] > 0 and (figure["floor"] or figure["theirs"]) > 0 for figure in figures)


@pytest.mark.heavy
def test_controls_are_timed_in_a_run_that_needs_some(bubblewrap_runtime, tmp_path):
    assert main(["controls", "--quick", "--no-peer", "--out", str(tmp_path)]) == 0
    figures = json.loads((tmp_path / "controls.json").read_text())["figures"]
    assert len(figures) == 2 and all(figure["ours"] > figure["theirs"] > 0 for figure in figures)
