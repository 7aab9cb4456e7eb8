import json

import pytest

from benchmarks.__main__ import describe, main
from benchmarks.frame import Figure


@pytest.mark.heavy
def test_the_measure_takes_every_case_and_draws_its_plot(tmp_path):
    assert main(["proxy", "--quick", "--no-peer", "--out", str(tmp_path)]) == 0
    figures = json.loads((tmp_path / "proxy.json").read_text())["figures"]
    assert [figure["unit"] for figure in figures] == [*["CPU-s"] * 6, "kB"]
    assert "bare forwarder" in (tmp_path / "cost-by-turn.svg").read_text()


@pytest.mark.heavy
def test_the_cost_of_a_huge_request_is_measured(tmp_path):
    assert main(["huge_request", "--quick", "--no-peer", "--out", str(tmp_path)]) == 0
    figures = json.loads((tmp_path / "huge_request.json").read_text())["figures"]
    assert [(figure["unit"], figure["ours"] > 0) for figure in figures] == [("MB", True), ("CPU-s", True)]


@pytest.mark.heavy
@pytest.mark.parametrize(("measure", "count"), [("trickle", 2), ("real_size", 6)])
def test_the_measure_does_its_checked_work(measure, count, tmp_path):
    assert main([measure, "--quick", "--no-peer", "--out", str(tmp_path)]) == 0
    figures = json.loads((tmp_path / f"{measure}.json").read_text())["figures"]
    assert len(figures) == count and figures[0]["ours"] > 0


@pytest.mark.parametrize(
    ("figure", "line"),
    [
        (Figure("CPU", "s", 1, 4, reach=5, aim=10), "4x as good (reach 5x, aim 10x): short"),
        (Figure("Rate", "1/s", 60, 10, better="higher", reach=5, aim=10), "6x as good (reach 5x, aim 10x): reached"),
        (Figure("CPU", "s", 3, 1, within=True, reach=2, aim=1.1), "within 3x (reach 2x, aim 1.1x): short"),
        (Figure("Rate", "1/s", 10, 11, better="higher", within=True, reach=2, aim=1.2), "1.2x): aim met"),
    ],
)
def test_a_ratio_is_judged_in_the_right_direction(figure, line):
    assert describe(figure).endswith(line)
