"""The files of the traces table: one row per trace, which gives back exactly the trace that went in."""

import base64
import json
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, astuple

from rollout_farm.errors import StorageError
from rollout_farm.store.arrow_file import ArrowFile, write_file
from rollout_farm.store.behaviour import behaviour
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.parked import fetch
from rollout_farm.store.schemas import TRACES
from rollout_farm.store.text import escape, unescape
from rollout_farm.trace.branches import branches
from rollout_farm.trace.calls import Call, Usage
from rollout_farm.trace.experts import PackedExperts, Parked, RoutedExperts
from rollout_farm.trace.messages import Hosted, Image, Message, Part, Text, Tool, ToolCall, Tools
from rollout_farm.trace.outcome import Identity, Receipt
from rollout_farm.trace.trace import Node, Stretch, Tokens, Trace, VersionSpan

_BATCH_BYTES = 256 * 1024
"""Traces share a record batch up to this size. Reading one trace decompresses its batch alone."""
_RECORD_BYTES = 200

_ARRAYS = {
    "token_ids": ("ids", "i"),
    "unexpanded_ids": ("unexpanded", "i"),
    "logprobs": ("logprobs", "f"),
    "ref_logprobs": ("ref_logprobs", "f"),
    "kept_ids": ("kept_ids", "i"),
    "kept_counts": ("kept_counts", "i"),
}
"""For each column, its field of `Tokens` and its type code."""
_SELDOM = ("kept_ids", "kept_counts")
"""These are null, as in format 1, unless some node has them."""

_EXPERTS = ("routed_experts", "packed_experts")
TOKEN_COLUMNS = frozenset({*_ARRAYS, *_EXPERTS})
_ROW = pa.struct(TRACES)
_NODE_FIELDS = [name for name in Node.__struct_fields__ if name != "tokens"]


class TraceRow(NamedTuple):
    """Still Python's values: most of the cost of making them Arrow's is the same for one row as for many."""

    values: dict[str, Any]
    size: int
    """About the bytes that it holds, or will once its experts are fetched."""
    packed: Sequence[bytes | Parked | None] = ()
    """The column `packed_experts`, unless that is null."""


def receipt_of(trace: Trace, file: str) -> Receipt:
    cut = branches(trace)
    versions = [span.version for node in trace.nodes if node.tokens for span in node.tokens.versions]
    answered = [call for call in trace.calls if call.kind == "main" and call.node is not None]
    replayed = [call.usage for call in trace.calls if call.replayed and call.node is not None]
    widths = (node.tokens.experts.row_bytes for node in trace.nodes if node.tokens and node.tokens.experts)
    return Receipt(
        file=file,
        num_turns=trace.num_turns,
        input_tokens=sum(call.usage.input_tokens for call in trace.calls),
        output_tokens=sum(call.usage.output_tokens for call in trace.calls),
        side_calls=sum(call.node is not None and call.kind == "side" for call in trace.calls),
        malformed_calls=sum(call.malformed_calls for call in trace.calls),
        branch_tokens=tuple(branch.num_tokens for branch in cut),
        branch_loss_tokens=tuple(branch.num_loss_tokens for branch in cut),
        policy_start=min(versions, default=None),
        policy_end=max(versions, default=None),
        untrainable=trace.untrainable,
        behaviour=behaviour(trace),
        last_reply_cut=any(call.finish == "length" for call in answered[-1:]),
        replayed_calls=len(replayed) or None,
        replayed_tokens=sum(usage.input_tokens + usage.output_tokens for usage in replayed) or None,
        expert_bytes=max(widths, default=None),
        model=trace.model,
        paid=sum((call.usage for call in trace.calls if not call.replayed), Usage()) if trace.model else None,
    )


def to_row(identity: Identity, trace: Trace) -> TraceRow:
    """Raises ArrowException or OverflowError for a trace that cannot be stored, so that it spoils no file."""
    images: dict[str, int] = {}
    row = asdict(identity) | {
        "stop": trace.stop,
        "history": trace.history,
        "untrainable": trace.untrainable,
        "model": trace.model,
        "num_turns": trace.num_turns,
        "num_branches": len(trace.leaves),
        "last_reply": trace.last_reply,
        "messages": [_message_record(message, images) for message in trace.messages],
        "images": [_image_record(url) for url in images],
        "tool_lists": [
            [asdict(tool) | {"parameters": json.dumps(tool.parameters, ensure_ascii=False)} for tool in tools.items]
            for tools in trace.tool_lists
        ],
        "calls": msgspec.to_builtins(trace.calls),
        "unanswered": trace.unanswered,
    }
    row = escape(row)
    size = len(msgspec.json.encode(row["tool_lists"])) + sum(map(len, images)) + sum(map(_size, trace.messages))
    size += _RECORD_BYTES * (2 + len(trace.nodes) + len(trace.calls))
    row["nodes"] = [_node_record(node) for node in trace.nodes]
    tokens = [node.tokens for node in trace.nodes]
    for column, (field, code) in _ARRAYS.items():
        pieces = [getattr(each, field, None) for each in tokens]
        if column in _SELDOM and not any(pieces):
            continue
        row[column] = [None if piece is None else np.frombuffer(piece, code) for piece in pieces]
        size += 4 * sum(map(len, filter(None, pieces)))
    experts = [each and each.experts for each in tokens]
    row["routed_experts"] = [each.data if isinstance(each, RoutedExperts) else None for each in experts]
    packed = [each.packed if isinstance(each, PackedExperts) else None for each in experts]
    if not all(number is None or abs(number) < 2**31 for number in _given_numbers(identity, trace)):
        pa.array([row], _ROW)  # Only Arrow knows which columns are wide enough.
    size += sum(map(_piece_size, (*row["routed_experts"], *packed)))
    return TraceRow(row, size, packed if any(packed) else ())


def _piece_size(piece: bytes | Parked | None) -> int:
    return piece.size if isinstance(piece, Parked) else len(piece or b"")


def _experts(record: dict[str, Any], row: dict[str, Any], node: int) -> RoutedExperts | PackedExperts:
    head = record["start"], record["layers"], record["top_k"], record["dtype"]
    if record["rows"] is None:
        return RoutedExperts(*head, row["routed_experts"][node])
    return PackedExperts(*head, record["rows"], row["packed_experts"][node])


def with_experts_unpacked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Fills in `routed_experts`, from `packed_experts` and `nodes`."""
    if batch["packed_experts"].null_count == len(batch):
        return batch
    column = [
        [node["experts"] and _experts(node["experts"], row, at).data for at, node in enumerate(row["nodes"])]
        for row in batch.select(["nodes", *_EXPERTS]).to_pylist()
    ]
    field = TRACES.field("routed_experts")
    return batch.set_column(batch.schema.get_field_index(field.name), field, pa.array(column, field.type))


def _from_row(row: dict[str, Any], arrays: dict[str, list[Any]]) -> tuple[Identity, Trace]:
    """`arrays` has the row's token columns, by their field of `Tokens`. Without them, the nodes have no tokens."""
    records, stored = row["nodes"], row
    row = unescape(row | dict.fromkeys(("nodes", *_EXPERTS)))
    nodes = [Node(**{name: record[name] for name in _NODE_FIELDS}) for record in records]
    if arrays:
        for index, (node, record) in enumerate(zip(nodes, records, strict=True)):
            if arrays["ids"][index] is not None:
                node.tokens = Tokens(
                    body_start=record["body_start"],
                    body_end=record["body_end"],
                    versions=tuple(VersionSpan(**span) for span in record["versions"]),
                    experts=record["experts"] and _experts(record["experts"], stored, index),
                    forced=tuple(Stretch(**stretch) for stretch in record["forced"] or ()),
                    constrained=tuple(Stretch(**stretch) for stretch in record["constrained"] or ()),
                    **{field: pieces[index] for field, pieces in arrays.items() if pieces},
                )
    images = [Image(image["url"] + base64.b64encode(image["data"] or b"").decode()) for image in row["images"]]
    for call in row["calls"]:
        call["template_args"], call["overruled"] = call["template_args"] or "", dict(call["overruled"] or ())
        call["replayed"] = call["replayed"] or 0
        call["usage"]["cache_write_tokens"] = call["usage"]["cache_write_tokens"] or 0
    trace = Trace(
        id=row["trace_id"],
        messages=[_message(record, images) for record in row["messages"]],
        tool_lists=[
            Tools(tuple(Tool(**tool | {"parameters": json.loads(tool["parameters"])}) for tool in tools))
            for tools in row["tool_lists"]
        ],
        nodes=nodes,
        calls=msgspec.convert(row["calls"], list[Call]),
        unanswered=row["unanswered"],
        stop=row["stop"],
        history=row["history"],
        untrainable=row["untrainable"],
        model=row["model"],
    )
    return Identity(**{name: row[name] for name in Identity.__struct_fields__}), trace


def write_traces(folder: RunFolder, file: str, rows: Sequence[TraceRow]) -> None:
    groups: list[list[TraceRow]] = []
    room = 0
    for row in rows:
        if row.size > room:
            groups.append([])
            room = _BATCH_BYTES
        groups[-1].append(row)
        room -= row.size
    index = [[row.values["trace_id"] for row in group] for group in groups]
    schema = TRACES.with_metadata({**TRACES.metadata, b"index": json.dumps(index)})
    write_file(folder, file, schema, (_batch(folder, group) for group in groups), compress=True)


def _batch(folder: RunFolder, rows: list[TraceRow]) -> pa.RecordBatch:
    batch = pa.RecordBatch.from_struct_array(pa.array([row.values for row in rows], _ROW))
    if not (pieces := [piece for row in rows for piece in row.packed]):
        return batch
    # Parked experts come into memory only here, a batch at a time, and straight into Arrow's buffer.
    offsets = np.cumsum([0, *map(_piece_size, pieces)], dtype=np.int64)
    sink = pa.FixedSizeBufferWriter(data := pa.allocate_buffer(int(offsets[-1])))
    for piece in fetch(folder, filter(None, pieces)):
        sink.write(piece)
    present = pa.array([piece is not None for piece in pieces]).buffers()[1]
    nodes = pa.Array.from_buffers(pa.large_binary(), len(pieces), [present, pa.py_buffer(offsets), data])
    starts = np.cumsum([0, *(len(row.packed) for row in rows)], dtype=np.int32)
    column = pa.ListArray.from_arrays(starts, nodes, mask=pa.array([not row.packed for row in rows]))
    return batch.set_column(TRACES.get_field_index("packed_experts"), TRACES.field("packed_experts"), column)


class _Arrays:
    """A token column of one batch: for each row, an array or None for each node."""

    def __init__(self, column: pa.ListArray, code: str) -> None:
        nodes, self._code = column.values, code
        self._rows, self._offsets = column.offsets.to_pylist(), nodes.offsets.to_pylist()
        self._present, self._values = nodes.is_valid().to_pylist(), nodes.values.to_numpy()

    def __getitem__(self, row: int) -> list[Any]:
        offsets = self._offsets
        return [
            array(self._code, self._values[offsets[node] : offsets[node + 1]].tobytes())
            if self._present[node]
            else None
            for node in range(self._rows[row], self._rows[row + 1])
        ]


class TraceFile:
    """Finds traces by id, through the index in the file's metadata."""

    def __init__(self, folder: RunFolder, file: str, columns: Collection[str] | None = None) -> None:
        self._file = ArrowFile(folder, file, columns, sparse=True)
        index = unescape(json.loads(self._file.metadata.get("index", "[]")))
        self._places = {key: (batch, row) for batch, keys in enumerate(index) for row, key in enumerate(keys)}
        self._held: tuple[int, pa.RecordBatch] = (-1, None)
        self._converted: tuple[int, list[dict[str, Any]], dict[str, _Arrays]] = (-1, [], {})

    def place(self, trace_id: str) -> tuple[int, int]:
        """Its batch and its row there. Reading in this order decompresses each batch once."""
        if trace_id not in self._places:
            raise StorageError(f"{self._file.where} does not hold the trace {trace_id!r}")
        return self._places[trace_id]

    def batch(self, index: int) -> pa.RecordBatch:
        if (held := self._held)[0] != index:
            self._held = held = index, self._file.batch(index)
        return held[1]

    def read(self, trace_id: str) -> tuple[Identity, Trace]:
        index, row = self.place(trace_id)
        if (converted := self._converted)[0] != index:
            # Each call into Arrow costs as much as converting a short trace, so a batch is converted whole.
            batch = self.batch(index)
            names = batch.schema.names
            rows = batch.select([name for name in names if name not in _ARRAYS]).to_pylist()
            tokens = _ARRAYS.items() if "token_ids" in names else ()
            self._converted = converted = (
                index,
                rows,
                {field: _Arrays(batch[name], code) for name, (field, code) in tokens if name in names},
            )
        return _from_row(converted[1][row], {field: column[row] for field, column in converted[2].items()})


def _size(message: Message) -> int:
    texts = [message.reasoning, message.signature, *(call.arguments for call in message.tool_calls)]
    texts += [
        part.text if isinstance(part, Text) else part.json for part in message.content if not isinstance(part, Image)
    ]
    return sum(map(len, texts))


def _given_numbers(identity: Identity, trace: Trace) -> Iterator[int | None]:
    """Those that a harness, an engine or a config chose. All others count or index what is in memory."""
    yield identity.attempt
    for call in trace.calls:
        yield from (call.sampling.top_k, call.sampling.max_tokens, call.sampling.seed, *astuple(call.usage))
    for node in trace.nodes:
        for span in node.tokens.versions if node.tokens else ():
            yield from astuple(span)
        if node.tokens and (experts := node.tokens.experts):
            yield from (experts.layers, experts.top_k)


def _message_record(message: Message, images: dict[str, int]) -> dict[str, Any]:
    content = [
        {"type": "image", "image": images.setdefault(part.url, len(images))}
        if isinstance(part, Image)
        else msgspec.to_builtins(part)
        for part in message.content
    ]
    return asdict(message) | {"content": content, "tool_calls": [asdict(call) for call in message.tool_calls]}


def _message(record: dict[str, Any], images: list[Image]) -> Message:
    def part(fields: dict[str, Any]) -> Part:
        if fields["type"] == "text":
            return Text(fields["text"])
        if fields["type"] == "image":
            return images[int(fields["image"])]
        return Hosted(fields["dialect"], fields["kind"], fields["json"])

    record["content"] = tuple(map(part, record["content"]))
    record["tool_calls"] = tuple(ToolCall(**call) for call in record["tool_calls"])
    return Message(**record)


def _image_record(url: str) -> dict[str, Any]:
    """The URL is `url` followed by `data` in base64. One that would not come back the same is kept whole."""
    head, mark, encoded = url.partition(";base64,")
    if mark and head.startswith("data:"):
        with suppress(ValueError):
            if base64.b64encode(data := base64.b64decode(encoded)).decode() == encoded:
                return {"url": head + mark, "data": data}
    return {"url": url, "data": None}


def _node_record(node: Node) -> dict[str, Any]:
    record = asdict(node)
    if tokens := node.tokens:
        record["body_start"], record["body_end"] = tokens.body_start, tokens.body_end
        record["versions"] = [asdict(span) for span in tokens.versions]
        record["experts"] = tokens.experts and asdict(tokens.experts)  # Its schema leaves out the bytes.
        record["forced"] = [asdict(stretch) for stretch in tokens.forced]
        record["constrained"] = [asdict(stretch) for stretch in tokens.constrained]
    return record
