"""Runs for the viewer's tests, made with the store's own writers, and a viewer on a thread of its own."""

import asyncio
import base64
import io
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from msgspec.structs import replace
from PIL import Image as Picture
from tokenizers import Tokenizer

from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import write_manifest
from rollout_farm.store.reader import open_run
from rollout_farm.store.scores import write_outcomes
from rollout_farm.store.steps import plan_step
from rollout_farm.store.traces import receipt_of, to_row, write_traces
from rollout_farm.trace.messages import Hosted, Image, Message, Text, Tool, ToolCall, Tools
from rollout_farm.trace.outcome import Blame, Identity, Mishap, Outcome, Verdict
from rollout_farm.trace.trace import Trace, VersionSpan
from rollout_farm.view.index import Index
from rollout_farm.view.server import viewing
from tests.store.runs import reply, say

MARKUP = "</pre>\"'><img src=/planted onerror=planted=1><script>planted=1</script><a id=planted href=//x.invalid>"
HOSTILE = f"{MARKUP}\x1b[2J\u202e\ud800&run=b#"


class Writer:
    def __init__(self, path, **manifest):
        self.folder = RunFolder(path)
        self.journal, self.files, self.steps = Journal(self.folder), 0, 0
        write_manifest(self.folder, {"config": {}} | manifest)

    def commit(self, pairs, step=False, **fields):
        """Of (outcome, trace) pairs. With `step`, they are a step too, though it has no shards."""
        self.files += 1
        traces, scores = f"traces/{self.files}.arrow", f"scores/{self.files}.arrow"
        write_traces(self.folder, traces, [to_row(outcome.identity, trace) for outcome, trace in pairs if trace])
        outcomes = [replace(outcome, receipt=trace and receipt_of(trace, traces)) for outcome, trace in pairs]
        write_outcomes(self.folder, scores, outcomes)
        if step:
            fields |= {"planned": (plan_step(self.steps, [[(each, 0) for each in outcomes]], 1),)}
            fields |= {"steps": (self.steps,)}
            self.steps += 1
        self.journal.append(scores=(scores,), traces=(traces,), **fields)
        return outcomes

    def index(self):
        index = Index(open_run(self.folder.uri))
        while index.advance():
            pass
        return index


def rollout(task, member, reward, said="Hello", attempt=1, agent="main", **fields):
    """With no reward, it failed and left no trace."""
    name = f"{task}-{member}"
    who = Identity(f"{name}.{attempt}.{agent}", name, attempt, f"g{task}-0", str(task), "digest", "sums", "chat", agent)
    if reward is None:
        return Outcome(who, "failed", error="sandbox: it is gone", component="sandbox", **fields), None
    trace = Trace("", stop="done")
    reply(trace, say(trace, None, "user", [10]), [20, 21], Message.of("assistant", said))
    return Outcome(who, "scored", reward, stop="done", timing={"total": 2.0, "agent": 1.5}, **fields), trace


def png():
    Picture.new("RGB", (24, 16), "teal").save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def hostile_trace(model_folder):
    """Branch 0 ends in a reply that a rule replaced. Branch 1 goes on from the replacement, with two versions."""
    ids = Tokenizer.from_file(str(model_folder / "tokenizer.json")).encode(f"{MARKUP} é").ids
    drawing = base64.b64encode(b'<svg xmlns="http://www.w3.org/2000/svg" onload="planted=1"/>').decode()
    images = [Image(url) for url in (png(), "http://x.invalid/a.png", f"data:image/svg+xml;base64,{drawing}")]
    calls = (ToolCall(HOSTILE, HOSTILE, HOSTILE), ToolCall("2", "bash", '{"<b id=planted>": "ls\\npwd"}'))
    asked = Message("user", (Text(HOSTILE), *images, Hosted(HOSTILE, HOSTILE, HOSTILE)))
    trace = Trace("", stop="done", tool_lists=[Tools((Tool(HOSTILE, HOSTILE, {MARKUP: MARKUP}),))])
    root = say(trace, None, "user", ids, asked, tools=0)
    first = reply(trace, root, ids, Message.of("assistant", HOSTILE, reasoning=HOSTILE, tool_calls=calls))
    result = say(trace, first, "tool", ids, Message.of("tool", "x" * 5000 + HOSTILE, tool_call_id=HOSTILE))
    blocked = reply(trace, result, ids, Message.of("assistant", f"rm {HOSTILE}"), excluded="rewritten")
    original = trace.nodes[blocked].message
    instead = say(trace, result, "assistant", ids, Message.of("assistant", "No."), cause="rewritten", original=original)
    last = reply(trace, say(trace, instead, "user", ids), ids, Message.of("assistant", HOSTILE))
    trace.nodes[last].tokens.versions = (VersionSpan(0, 0, 3), VersionSpan(1, 3, len(ids)))
    trace.calls.append(replace(trace.calls[0], node=None, error=HOSTILE))
    return trace


def hostile_run(path, model_folder, reward=1.0):
    """A group whose every text is hostile: two suspected hacks, one with its judge's trace, and a failure."""
    judges = [{"id": "rubric", "name": HOSTILE, "weight": 0}]
    config = {"model": {"name": HOSTILE, "tokenizer": str(model_folder)}, "judges": judges}
    writer, trace = Writer(path, config=config, command=HOSTILE), hostile_trace(model_folder)
    who = Identity("first", "r0", 1, HOSTILE, HOSTILE, HOSTILE, HOSTILE, HOSTILE, HOSTILE)
    first = Outcome(
        who,
        "scored",
        reward,
        rewards={HOSTILE: 0.0, "own": reward},
        metrics={HOSTILE: float("nan")},
        stop="done",
        timing={HOSTILE: 1.0},
        logs={HOSTILE: HOSTILE},
        blame=Blame("agent", f"evidence {HOSTILE}"),
        mishaps=(Mishap("tool_exception", f"cause {HOSTILE}", f"traceback {HOSTILE}", 3),),
        node=HOSTILE,
        verdicts=(Verdict(HOSTILE, HOSTILE, HOSTILE, 0.0, f"because {HOSTILE}", 1),),
    )
    judge = Outcome(replace(who, trace_id="judge", agent=f"j{HOSTILE}"), "unscored", trainable=False, lead=False)
    second = replace(first, identity=replace(who, trace_id="second", rollout_id="r1"))
    failed = Outcome(replace(who, trace_id="failed", rollout_id="r2"), "failed", error=HOSTILE, component="grader")
    writer.commit([(first, trace), (judge, trace), (second, trace), (failed, None)], step=True)
    return writer


@contextmanager
def served(*writers):
    """Yields the URL. Playwright has the test's own thread."""
    url, done = Future(), threading.Event()

    async def serve():
        async with viewing([open_run(writer.folder.uri) for writer in writers], 0) as address:
            url.set_result(address)
            await asyncio.to_thread(done.wait)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(asyncio.run, serve())
        try:
            yield url.result(120)
        finally:
            done.set()
            serving.result()
