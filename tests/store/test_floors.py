import json

from msgspec.structs import replace

from rollout_farm.farm.report.progress import NewsOnly
from rollout_farm.farm.stored.reshard import SampleSettings, reshard
from rollout_farm.store.audit import audit
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.reader import Run
from rollout_farm.store.scores import write_outcomes
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Blame, Mishap
from rollout_farm.trainers.export import Export
from tests.store.runs import one_turn
from tests.trainers.played import Farm


async def test_a_floor_is_marked_and_never_beats_a_grade_in_a_step_or_an_export(tmp_path):
    farm, traces = Farm(RunFolder(tmp_path / "old"), group_size=3), [one_turn(length) for length in (1, 2, 3)]
    traces[1].messages[1] = Message.of("assistant", "nearly")
    junk, nearly, _ = farm.group("g", zip(traces, (0.0, -1.0, -2.0), strict=True))
    junk = replace(junk, blame=Blame("agent", "others are graded"), mishaps=(Mishap("floor", "why"),), node="n1")
    write_outcomes(farm.folder, "scores/1.arrow", [junk])
    await reshard(Run(farm.folder), RunFolder(tmp_path / "new"), SampleSettings(), NewsOnly(print))
    run = Run(RunFolder(tmp_path / "new"))

    assert run.traces(["reward", "floored", "blame", "mishaps", "node"]).to_pylist()[0] == {
        "reward": 0.0,
        "floored": True,
        "blame": {"on": "agent", "evidence": "others are graded"},
        "mishaps": [{"kind": "floor", "cause": "why", "traceback": "", "count": 1, "broken_tool": None}],
        "node": "n1",
    }
    samples = run.samples(columns=["reward", "floored"]).to_pydict()
    assert samples == {"reward": [-2.0, -1.0, -2.0], "floored": [True, False, False]}
    assert audit(run).problems == []
    Export(run, "preference").write(str(tmp_path / "pairs.jsonl"))
    pair = json.loads((tmp_path / "pairs.jsonl").read_text())
    assert (pair["chosen_trace_id"], pair["rejected_trace_id"]) == (nearly.identity.trace_id, junk.identity.trace_id)
