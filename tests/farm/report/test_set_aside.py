from rollout_farm.cli.summary import print_summary
from rollout_farm.farm.report.summary import Tally


def test_a_run_made_of_another_says_what_the_other_refused(capsys):
    old, new = Tally(1, 1), Tally(1, 1)
    for tally in (old, new):
        tally.plan("terminal", "bash", 80)
        tally.plan("sums", "bash", 5)
    old.set_aside.totals = {"terminal": 89, "sums": 5}
    for number in range(9):
        old.set_aside.refuse("terminal", str(number), "too large")
    for _ in range(2):  # Each drive of a rescore asks.
        new.set_aside.inherit(old.as_dict())
    assert new.as_dict() == old.as_dict()
    print_summary(new.as_dict(), "out")
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:4]]
    starts = ("terminal bash 80 of 89 80 ", "sums bash 5 of 5 5 ", "all 85 of 94 85 ")
    assert all(row.startswith(start) for row, start in zip(rows, starts, strict=True)), rows
