"""The turns of rollouts that are not yet committed. Each proxy keeps one log of them, in `turns/NAME/`.

A log is a series of records, one for each call. It begins anew, as a later generation, once most of it is of committed
rollouts. In a folder a generation is one file, which gets each record before its reply leaves and is synced in batches.
An object store cannot append, so there each batch is an object, and a generation has a bounded number of them.
"""

import asyncio
import struct
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import msgspec
import xxhash

from rollout_farm.errors import StorageError, describe
from rollout_farm.store.folder import Appender, RunFolder
from rollout_farm.store.parking import SUFFIX, Parking, bring_back, delete_files
from rollout_farm.store.spool import TraceSpool
from rollout_farm.store.traces import TraceFile
from rollout_farm.trace.calls import Call
from rollout_farm.trace.messages import Message, Tools
from rollout_farm.trace.outcome import Identity, Receipt
from rollout_farm.trace.trace import Node, Tokens, Trace

BATCH_SECONDS = 2.0
_MOST_OBJECTS = 32
_HEADER = struct.Struct("<QQ")
"""A record's length and its checksum."""


class _Record(msgspec.Struct, omit_defaults=True):
    """What has changed in one trace. Nodes and calls are by index, as a few change after they are added."""

    trace_id: str
    identity: Identity | None = None
    start: Trace | None = None
    """With `identity`, in a trace's first record: the trace when it was empty."""
    messages: list[Message] = []
    tool_lists: list[Tools] = []
    nodes: dict[int, Node] = {}
    calls: dict[int, Call] = {}
    untrainable: str | None = None
    receipt: Receipt | None = None
    """The sealed trace is durable there."""
    committed: bool = False


_ENCODER = msgspec.msgpack.Encoder(enc_hook=lambda ids: (ids.typecode, ids.tobytes()))
_DECODER = msgspec.msgpack.Decoder(_Record, dec_hook=lambda _, fields: array(*fields))


@dataclass(slots=True)
class Logged:
    """A trace as a log has it. Once it is sealed and stored, the log has only its receipt."""

    identity: Identity
    trace: Trace | None
    receipt: Receipt | None = None

    def read(self, folder: RunFolder) -> Trace:
        if self.trace is not None:
            bring_back(folder, self.trace)
            return self.trace
        assert self.receipt is not None
        return TraceFile(folder, self.receipt.file).read(self.identity.trace_id)[1]


@dataclass(slots=True)
class _Written:
    """How much of one trace is in the present generation."""

    size: int = 0
    messages: int = 0
    tool_lists: int = 0
    nodes: list[tuple[str | None, bool]] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    """These two hold what can still change of each node and call."""
    receipt: bool = False


class TurnLog:
    """Each batch takes whatever has changed in its traces. A fault is the spool's."""

    def __init__(self, folder: RunFolder, spool: TraceSpool) -> None:
        self.name = uuid.uuid4().hex[:16]
        self._folder, self._spool = folder, spool
        self.parking = Parking(folder, self.name)
        self._attempts: dict[str, dict[str, Logged]] = {}
        self._written: dict[str, _Written] = {}
        self._committed: list[str] = []
        self._files: list[str] = []
        self._end: Appender | None = None
        """Of the present generation's file, unless the next is being written."""
        self._generation = self._size = self._durable_size = 0
        self._writing, self._closing = asyncio.Lock(), asyncio.Event()

    async def __aenter__(self) -> Self:
        self._writer = asyncio.create_task(self._keep_writing())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._closing.set()
        await self._writer
        if end := self._end:
            self._end = None
            end.close()

    def follow(self, identity: Identity, trace: Trace) -> None:
        self._attempts.setdefault(identity.attempt_id, {})[identity.trace_id] = Logged(identity, trace)

    def sealed(self, identity: Identity, receipt: Receipt) -> None:
        self.parking.close(identity.trace_id, receipt.file)
        if logged := self._attempts.get(identity.attempt_id, {}).get(identity.trace_id):
            logged.receipt = receipt

    def release(self, attempt_ids: Iterable[str]) -> None:
        """These attempts are committed, so their records can go."""
        self.parking.release(attempt_ids := list(attempt_ids))
        for id in attempt_ids:
            self._committed += (each for each in self._attempts.pop(id, ()) if self._written.pop(each, None))

    async def park(self, identity: Identity, tokens: Tokens | None) -> None:
        """Take routed experts out of memory. Call it before their node is followed, so that the log only names them."""
        try:
            if not self._spool.error:
                await self.parking.park(identity, tokens)
        except StorageError as error:
            self._spool.error = error

    async def write_ahead(self, identity: Identity) -> None:
        """In a folder, the trace's calls so far will outlive this process."""
        if self._end is None:
            if self._folder.local:
                await asyncio.shield(self.flush())
        elif not self._spool.error and identity.trace_id in (traces := self._attempts.get(identity.attempt_id, {})):
            self._size += len(records := self._records_of(traces, identity.trace_id))
            try:
                self._end.write(records)
            except StorageError as error:
                self._spool.error = error

    async def flush(self) -> None:
        async with self._writing:
            if self._spool.error:
                return
            records, traces = b"".join(self._records()), len(self._written)
            if not records and self._size == self._durable_size:
                return
            size = sum(each.size for each in self._written.values())
            try:
                if self._files and len(self._files) < _MOST_OBJECTS and traces and self._size < 2 * size + 2**16:
                    await self._append(records)
                    return
                if self._files:
                    self._written = {}
                    records = b"".join(self._records())
                old, self._end = self._end, None
                self._end = await asyncio.to_thread(self._begin_anew, old, records if self._written else b"")
            except StorageError as error:
                self._spool.error = error

    async def _keep_writing(self) -> None:
        closing = False
        while not closing:
            with suppress(TimeoutError):
                async with asyncio.timeout(BATCH_SECONDS):
                    await self._closing.wait()
            closing = self._closing.is_set()
            try:
                unneeded = self.parking.take_unneeded(self._spool.has_stored)
                await self.flush()
                if unneeded and not self._spool.error:
                    await asyncio.to_thread(delete_files, self._folder, unneeded)
            except Exception as error:
                self._spool.error = StorageError(f"cannot log turns in {self._folder.uri}: {describe(error)}")

    def _records(self) -> Iterator[bytes]:
        committed, self._committed = self._committed, []
        yield from (_framed(_Record(id, committed=True)) for id in committed)
        for traces in self._attempts.values():
            yield from (self._records_of(traces, id) for id in list(traces))

    def _records_of(self, traces: dict[str, Logged], id: str) -> bytes:
        logged = traces[id]
        if logged.receipt and self._spool.has_stored(logged.receipt.file):
            logged.trace = None
        if logged.trace and not logged.trace.calls:
            return b""
        written = self._written.setdefault(id, _Written())
        try:
            records = b"".join(map(_framed, _news(logged, written)))
        except (OverflowError, UnicodeError):  # Nor can it be stored, as its seal will say.
            del traces[id], self._written[id]
            return b""
        written.size = len(records) + (written.size if logged.trace else 0) if records else written.size
        return records

    async def _append(self, records: bytes) -> None:
        self._size = self._durable_size = self._size + len(records)
        if self._end:
            self._end.write(records)
            await asyncio.to_thread(self._end.sync)
        else:
            await asyncio.to_thread(self._add_file, records)

    def _begin_anew(self, old_end: Appender | None, records: bytes) -> Appender | None:
        if old_end:
            old_end.close()
        old, self._files = self._files, []
        self._generation += 1
        self._size = self._durable_size = len(records)
        if records:
            self._add_file(records)
        for file in reversed(old):
            self._folder.delete(file)
        return self._folder.appender(self._files[0]) if records and self._folder.local else None

    def _add_file(self, records: bytes) -> None:
        self._files.append(f"turns/{self.name}/{self._generation:09}-{len(self._files):02}.log")
        self._folder.put(self._files[-1], records)


def _news(logged: Logged, written: _Written) -> Iterator[_Record]:
    """The records that bring `written` up to date, as it does. Each leaves a whole trace, should the next be torn."""
    trace, id = logged.trace, logged.identity.trace_id
    if trace is None:
        if not written.receipt:
            written.receipt = True
            yield _Record(id, logged.identity, receipt=logged.receipt)
        return
    if not written.kinds:
        yield _Record(id, logged.identity, Trace(id, history=trace.history, model=trace.model))
    states, kinds = [(node.excluded, not node.tokens) for node in trace.nodes], [call.kind for call in trace.calls]
    if written.nodes != states[: len(written.nodes)] or written.kinds != kinds[: len(written.kinds)]:
        nodes = {at: trace.nodes[at] for at, state in enumerate(written.nodes) if state != states[at]}
        calls = {at: trace.calls[at] for at, kind in enumerate(written.kinds) if kind != kinds[at]}
        yield _Record(id, nodes=nodes, calls=calls, untrainable=trace.untrainable)
    start = len(written.nodes)
    for at, call in enumerate(trace.calls[len(written.kinds) :], len(written.kinds)):
        # What a rule delivered in place of a reply is the node right after it.
        end = start if call.node is None else call.node + 1 + (trace.nodes[call.node].excluded == "rewritten")
        new = trace.nodes[start:end]
        messages = max([written.messages, *(max(node.message, node.original or 0) + 1 for node in new)])
        tool_lists = max([written.tool_lists, *(node.tools + 1 for node in new if node.tools is not None)])
        yield _Record(
            id,
            messages=trace.messages[written.messages : messages],
            tool_lists=trace.tool_lists[written.tool_lists : tool_lists],
            nodes=dict(enumerate(new, start)),
            calls={at: call},
            untrainable=trace.untrainable,
        )
        start, written.messages, written.tool_lists = end, messages, tool_lists
    written.nodes, written.kinds = list(states[:start]), list(kinds)


def _framed(record: _Record) -> bytes:
    body = _ENCODER.encode(record)
    return _HEADER.pack(len(body), xxhash.xxh3_64_intdigest(body)) + body


def _unframed(data: bytes) -> Iterator[_Record]:
    """Up to the first that is torn."""
    view = memoryview(data)
    while len(view) >= _HEADER.size:
        length, checksum = _HEADER.unpack_from(view)
        body, view = view[_HEADER.size : _HEADER.size + length], view[_HEADER.size + length :]
        if len(body) < length or xxhash.xxh3_64_intdigest(body) != checksum:
            return
        yield _DECODER.decode(body)


def log_names(folder: RunFolder) -> list[str]:
    files = (file for file in folder.list("turns") if file.endswith((".log", ".zst")))
    return list(dict.fromkeys(file.split("/")[1].removesuffix(SUFFIX) for file in files))


def read_log(folder: RunFolder, name: str, wanted: Callable[[Identity], bool] = lambda _: True) -> list[Logged]:
    """The traces of one log that have a call and were not known to be committed. Its proxy may still be writing."""
    found: dict[str, Logged] = {}
    for record in _unframed(_latest_generation(folder, name)):
        if record.identity and wanted(record.identity):
            found[record.trace_id] = Logged(record.identity, record.start, record.receipt)
        elif record.committed:
            found.pop(record.trace_id, None)
        elif (logged := found.get(record.trace_id)) and (trace := logged.trace):
            trace.messages += record.messages
            trace.tool_lists += record.tool_lists
            for at, node in record.nodes.items():
                trace.nodes[at : at + 1] = [node]
            for at, call in record.calls.items():
                trace.calls[at : at + 1] = [call]
            trace.untrainable = record.untrainable
    return [each for each in found.values() if each.trace is None or each.trace.calls]


def _latest_generation(folder: RunFolder, name: str) -> bytes:
    while files := folder.list(f"turns/{name}"):
        batches = [folder.get(file) for file in files if file.startswith(files[-1].rpartition("-")[0])]
        if None not in batches:
            return b"".join(filter(None, batches))
    return b""


def delete_log(folder: RunFolder, name: str) -> None:
    for file in folder.list(f"turns/{name}"):
        folder.delete(file)
    delete_files(folder, folder.list(f"turns/{name}{SUFFIX}"))
    for each in (name, name + SUFFIX):
        if folder.local:
            with suppress(OSError):
                (folder.local / "turns" / each).rmdir()


def running(folder: RunFolder) -> Iterator[tuple[Identity, Trace]]:
    for name in log_names(folder):
        for each in read_log(folder, name):
            try:
                yield each.identity, each.read(folder)
            except StorageError:
                # Its parked experts go once it is committed, and the log then no longer has it.
                if read_log(folder, name, each.identity.__eq__):
                    raise
