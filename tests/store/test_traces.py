import base64
import random
from array import array

import pyarrow as pa
import pytest

from rollout_farm.errors import StorageError
from rollout_farm.store.arrow_file import write_file
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.schemas import TRACES
from rollout_farm.store.traces import TraceFile, to_row, write_traces
from rollout_farm.trace.calls import Call, SamplingParams, Usage
from rollout_farm.trace.experts import RoutedExperts
from rollout_farm.trace.messages import Hosted, Image, Message, Text, Tool, ToolCall, Tools
from rollout_farm.trace.trace import Node, Tokens, Trace, VersionSpan
from tests.store.runs import identity, long_trace

PIECES = ["a", " ", "\n", "\0", "é", "😀", "\ud83d", "\ude00", "\ufdd0", "d83d", '"', "\\"]


def random_trace(chance, trace_id):
    def some(make, most=3):
        return [make() for _ in range(chance.randint(0, most))]

    def maybe(value):
        return chance.choice([None, value])

    def text():
        return "".join(some(lambda: chance.choice(PIECES), 6))

    def number():
        return chance.randrange(2**31)

    def part():
        encoded = base64.b64encode(chance.randbytes(chance.randrange(5))).decode()
        url = chance.choice([f"data:image/png;base64,{encoded}", f"data:;base64,{encoded}{text()}", text()])
        return chance.choice([Text(text()), Image(url), Hosted(text(), text(), text())])

    def message():
        calls = tuple(some(lambda: ToolCall(text(), text(), text())))
        return Message(chance.choice(["user", "assistant"]), tuple(some(part)), text(), calls, text(), text())

    def tokens():
        return Tokens(
            ids=array("i", some(number, 9)),
            body_start=number(),
            body_end=number(),
            logprobs=maybe(array("f", some(chance.random))),
            ref_logprobs=maybe(array("f", some(chance.random))),
            versions=tuple(some(lambda: VersionSpan(number(), number(), number()))),
            unexpanded=maybe(array("i", some(number))),
            experts=maybe(RoutedExperts(number(), 2, 3, "uint8", chance.randbytes(chance.choice([0, 12])))),
        )

    def tool():
        return Tool(text(), text(), {"z": [text(), 1.5, None, 10**30], text(): {"a": True}})

    trace = Trace(trace_id, some(message, 6), some(lambda: Tools(tuple(some(tool)))), unanswered=some(number))
    trace.stop, trace.untrainable = maybe("timeout"), maybe(text())
    trace.history = chance.choice(["restored", "as-sent"])
    for index in range(len(trace.messages)):
        parent = maybe(chance.randrange(index)) if index else None
        labels = maybe(number()), maybe(number()), maybe("template"), maybe("defective"), maybe(number())
        trace.nodes.append(Node(parent, index, *labels, maybe(tokens())))
        sampling = SamplingParams(maybe(chance.random()), maybe(0.9), maybe(-1), maybe(number()), maybe(2**63 - 1))
        usage = Usage(number(), number(), number())
        ending = maybe(index), maybe("length"), usage, number(), text(), text(), maybe(text())
        trace.calls.append(Call(text(), "main", sampling, chance.random(), chance.random(), *ending))
    return trace


def test_any_trace_comes_back_exactly(run_folder):
    identities = [identity(f"r\ud800{seed}") for seed in range(200)]
    traces = [random_trace(random.Random(seed), who.trace_id) for seed, who in enumerate(identities)]
    write_traces(run_folder, "traces/a.arrow", list(map(to_row, identities, traces)))
    file = TraceFile(run_folder, "traces/a.arrow")
    for who, trace in zip(identities, traces, strict=True):
        found = file.read(who.trace_id)
        assert found == (who, trace)
        assert repr(found[1].tool_lists) == repr(trace.tool_lists)


def test_size_is_linear_in_turns_and_known_before_the_row_is_written():
    rows = [to_row(identity("a"), long_trace(turns)) for turns in (100, 200)]
    short, long = (pa.array([row.values], pa.struct(TRACES)).nbytes for row in rows)
    assert 1.8 * short < long <= 2.2 * short
    assert 0.9 * long < rows[1].size < 2 * long


@pytest.mark.parametrize(
    "spoil",
    [
        lambda trace: setattr(trace.calls[0], "sampling", SamplingParams(top_k=2**70)),
        lambda trace: setattr(trace.calls[0], "sampling", SamplingParams(max_tokens=-(2**70))),
        lambda trace: setattr(trace.calls[0], "usage", Usage(cached_tokens=2**70)),
        lambda trace: setattr(trace.nodes[-1].tokens, "versions", (VersionSpan(2**70, 0, 1),)),
        lambda trace: setattr(trace.nodes[-1].tokens, "versions", (VersionSpan(1, 0, 2**31),)),
    ],
)
def test_a_number_that_fits_no_column_is_refused_before_the_row_joins_a_file(spoil):
    spoil(trace := long_trace(2))
    with pytest.raises((pa.ArrowException, OverflowError)):
        to_row(identity("a"), trace)


def test_plain_pyarrow_reads_a_file_in_which_a_repeated_image_is_stored_once(tmp_path):
    image = Image("data:image/png;base64," + base64.b64encode(b"pixels").decode())
    trace = Trace.of(Message("user", (Text("look" * 100_000), image)), Message("tool", (image,)))
    write_traces(RunFolder(tmp_path), "a.arrow", [to_row(identity("a"), trace)])
    table = pa.ipc.open_file(tmp_path / "a.arrow").read_all()
    assert table.schema.metadata[b"format"] == b"2"
    assert table["images"].to_pylist() == [[{"url": "data:image/png;base64,", "data": b"pixels"}]]
    assert [message["content"][-1]["image"] for message in table["messages"][0].as_py()] == [0, 0]
    assert (tmp_path / "a.arrow").stat().st_size < 40_000


def test_one_trace_is_read_without_the_rest_of_its_file(run_folder):
    traces = {identity(f"r{seed}"): long_trace(60, seed) for seed in range(12)}
    write_traces(run_folder, "a.arrow", [to_row(who, trace) for who, trace in traces.items()])
    data = bytearray(run_folder.get("a.arrow"))
    data[len(data) // 3 : len(data) * 2 // 3] = bytes(len(data) * 2 // 3 - len(data) // 3)
    run_folder.put("a.arrow", bytes(data))
    file = TraceFile(run_folder, "a.arrow")
    for who in (identity("r0"), identity("r11")):
        assert file.read(who.trace_id)[1].nodes == traces[who].nodes
    with pytest.raises(StorageError, match=r"a\.arrow is damaged"):
        file.read(identity("r6").trace_id)


def test_a_newer_format_is_refused(tmp_path):
    write_file(RunFolder(tmp_path), "a.arrow", TRACES.with_metadata({"format": "3"}), [], compress=True)
    with pytest.raises(StorageError, match=r"a\.arrow has format 3.*upgrade"):
        TraceFile(RunFolder(tmp_path), "a.arrow")
