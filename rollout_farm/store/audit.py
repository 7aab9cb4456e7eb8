"""Rechecks a stored run against the promises made of it, using none of the code that lays out samples."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollout_farm.errors import FarmError, counted
from rollout_farm.store.arrow_file import ArrowFile
from rollout_farm.store.audit_checkpoints import check_checkpoints
from rollout_farm.store.audit_experts import check_experts, describe_experts, true_experts
from rollout_farm.store.audit_lineage import Lineage
from rollout_farm.store.audit_signals import SIGNAL_COLUMNS, check_kept_ids, check_signals
from rollout_farm.store.commits import Journal
from rollout_farm.store.exchange import read_change, read_offer
from rollout_farm.store.format import record_numbers
from rollout_farm.store.labels import read_labels
from rollout_farm.store.reader import Run
from rollout_farm.store.scores import score_batches, to_outcomes
from rollout_farm.store.steps import PlannedTrace, RankSize, StepPlan
from rollout_farm.store.text import unescape
from rollout_farm.store.traces import TraceFile, receipt_of
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.trace import Stretch, Tokens, Trace, token_digest

_MAX_PROBLEMS = 1000
_PER_TOKEN = ("token_ids", "sampled_mask", "loss_mask", "logprobs", "constrained_mask", *SIGNAL_COLUMNS)
_SCALARS = ("trace_id", "branch", "reward", "advantage")


@dataclass
class AuditReport:
    problems: list[str] = field(default_factory=list)
    """The first thousand."""
    traces: int = 0
    samples: int = 0
    branches_by_cause: Counter[str] = field(default_factory=Counter)
    """Of every branch but each trace's first."""
    excluded_tokens: Counter[str] = field(default_factory=Counter)
    """Sampled tokens that take no loss, by reason. `shared` counts repeats of those that took it in another sample."""

    @property
    def ok(self) -> bool:
        return not self.problems


def audit(run: Run) -> AuditReport:
    auditor = _Auditor(run)
    auditor.collect("the run", auditor.check_files())
    auditor.collect("the run", check_checkpoints(run.folder))
    auditor.collect("the run", auditor.check_run())
    return auditor.report


class _Auditor:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.report = AuditReport()
        self.scores: dict[str, tuple[str, float | None]] = {}
        """By trace: its rollout, and its reward if it was scored."""
        self.sharded: dict[str, int] = {}
        self.held_back: set[str] = set()
        self.floored: set[str] = set()

    def collect(self, subject: str, problems: Iterator[str]) -> None:
        """A file that cannot be read is one more problem, not the end of the audit."""
        try:
            for problem in problems:
                self._note(f"{subject}: {problem}")
        except FarmError as error:
            self._note(f"{subject}: {error}")

    def _note(self, problem: str) -> None:
        if len(self.report.problems) < _MAX_PROBLEMS and problem not in self.report.problems:
            self.report.problems.append(problem)

    def check_files(self) -> Iterator[str]:
        """Every byte against its checksum, since the other checks pass over some columns. They read shards whole."""
        folder = self.run.folder
        yield from _fault(partial(read_labels, folder))
        for number in record_numbers(folder, "weights"):
            yield from _fault(partial(read_offer, folder, number))
        for number in record_numbers(folder, "changes"):
            yield from _fault(partial(read_change, folder, number))
        for file in dict.fromkeys(file for each in Journal(folder).read() for file in (*each.scores, *each.traces)):
            yield from _fault(partial(ArrowFile, folder, file))

    def check_run(self) -> Iterator[str]:
        # Steps first: on a live run, every score that they use is then among those read next.
        readable = set(self.run.steps)
        newest = max(readable, default=self.run.pruned_before - 1)
        seen: set[int] = set()
        folder, lineage = self.run.folder, Lineage()
        for commit in Journal(folder).read():
            lineage.add_commit(commit)
            for batch in (batch for file in commit.scores for batch in score_batches(folder, file, None)):
                for outcome in to_outcomes(batch):
                    lineage.add_outcome(commit, outcome)
                    self.collect(f"trace {outcome.identity.trace_id}", self._check_outcome(outcome))
        for commit in Journal(folder).read():
            for plan in (plan for plan in commit.planned if not lineage.is_abandoned(commit, plan)):
                self.collect(f"step {plan.step}", lineage.check(commit, plan))
                if plan.step in seen:
                    yield f"step {plan.step} was planned twice"
                elif plan.step <= newest:
                    self.collect(f"step {plan.step}", self._check_plan(plan))
                    if plan.step in readable:
                        self.collect(f"step {plan.step}", self._check_shards(plan))
                seen.add(plan.step)

    def _check_outcome(self, outcome: Outcome) -> Iterator[str]:
        identity, scored = outcome.identity, outcome.status == "scored"
        if identity.trace_id in self.scores:
            yield "it has two rows in the scores table"
        self.scores[identity.trace_id] = identity.rollout_id, outcome.reward if scored else None
        if scored and not outcome.competes:
            self.held_back.add(identity.trace_id)
        if outcome.floored:
            self.floored.add(identity.trace_id)
        if not scored and outcome.reward is not None:
            yield f"it is {outcome.status}, yet has the reward {outcome.reward}"
        if scored and (outcome.reward is None or not math.isfinite(outcome.reward)):
            yield f"it is scored, yet its reward is {outcome.reward}"
        if outcome.receipt is None or (trace := self.run.trace(outcome)) is None:
            return
        self.report.traces += 1
        if broken := list(_check_references(trace)):
            yield from broken
            return
        yield from _check_calls(trace)
        yield from check_kept_ids(trace)
        yield from check_experts(trace)
        if repeats := len(trace.messages) - len(set(trace.messages)):
            yield f"it stores {counted(repeats, 'message')} twice"
        # What counts as behaviour may grow from release to release.
        receipt = msgspec.structs.replace(receipt_of(trace, outcome.receipt.file), behaviour=outcome.receipt.behaviour)
        if outcome.receipt.last_reply_cut is None:
            receipt = msgspec.structs.replace(receipt, last_reply_cut=None)
        if outcome.receipt.expert_bytes is None:
            receipt = msgspec.structs.replace(receipt, expert_bytes=None)
        if receipt != outcome.receipt:
            yield "it does not match its receipt"
        self.report.branches_by_cause.update(node.cause for node in trace.nodes if node.cause)
        for index, node in enumerate(trace.nodes):
            if node.call is not None and node.tokens and (reason := _exclusion(trace, index)):
                self.report.excluded_tokens[reason] += int((~_marked(node.tokens, node.tokens.forced)).sum())

    def _check_plan(self, plan: StepPlan) -> Iterator[str]:
        for planned in plan.traces:
            rollout, reward = self.scores.get(planned.trace_id, ("", None))
            # A step lowers a floor to the worst grade in its group.
            lowered = planned.trace_id in self.floored and reward is not None and planned.reward < reward
            if reward != planned.reward and not lowered:
                yield f"it gives trace {planned.trace_id} the reward {planned.reward}, but its score is {reward}"
            if planned.trace_id in self.held_back:
                yield f"it holds trace {planned.trace_id}, which is flagged or not trainable"
            if rollout and self.sharded.setdefault(rollout, plan.step) != plan.step:
                yield f"rollout {rollout} is in step {self.sharded[rollout]} too"

    def _check_shards(self, plan: StepPlan) -> Iterator[str]:
        samples: dict[str, list[dict[str, Any]]] = defaultdict(list)
        sizes, claims = [], set()
        for rank in range(plan.ranks):
            shard = self.run.samples(plan.step, rank, unpack=False)
            self.report.samples += shard.num_rows
            masks = [mask.values for mask in shard["loss_mask"]]
            sizes.append(RankSize(sorted(map(len, masks)), sum(mask.true_count for mask in masks)))
            claims.add(shard.schema.metadata.get(b"sizes"))
            experts = [describe_experts(batch, row) for batch in shard.to_batches() for row in range(len(batch))]
            for index, row in enumerate(unescape(shard.select(_SCALARS).to_pylist())):
                row["experts"] = experts[index]
                samples[row["trace_id"]].append(row | {name: shard[name][index].values for name in _PER_TOKEN})
        if any(_decoded(claim) != sizes for claim in claims):
            yield "the sizes in its shards' metadata are not those of its samples"
        attempts: dict[tuple[str, str], str] = {}
        open_file = lru_cache(1)(partial(TraceFile, self.run.folder))
        for planned in sorted(plan.traces, key=lambda planned: planned.file):
            identity, trace = open_file(planned.file).read(planned.trace_id)
            if attempts.setdefault((identity.rollout_id, identity.agent), trace.id) != trace.id:
                yield f"it holds two attempts of rollout {identity.rollout_id}"
            rows = samples.pop(planned.trace_id, [])
            if not any(_check_references(trace)):
                self.collect(f"step {plan.step}, trace {trace.id}", self._check_samples(planned, trace, rows))
        for trace_id in samples:
            yield f"it has samples of trace {trace_id}, which its plan does not name"

    def _check_samples(self, planned: PlannedTrace, trace: Trace, rows: list[dict[str, Any]]) -> Iterator[str]:
        leaves = trace.leaves
        replies = {index: node.tokens for index, node in enumerate(trace.nodes) if node.tokens and node.tokens.logprobs}
        losses = {index: np.zeros(tokens.body_end - tokens.body_start, int) for index, tokens in replies.items()}
        for row in rows:
            name = f"branch {row['branch']}"
            if (row["reward"], row["advantage"]) != (planned.reward, planned.advantage):
                yield f"{name} has another reward or advantage than the plan"
            ids, sampled, loss, logprobs = (row[column].to_numpy(zero_copy_only=False) for column in _PER_TOKEN[:4])
            constrained = np.zeros(len(ids), bool) if (marks := row["constrained_mask"]) is None else np.array(marks)
            path = trace.path(leaves[row["branch"]]) if row["branch"] in range(len(leaves)) else []
            pieces = [(index, tokens) for index in path if (tokens := trace.nodes[index].tokens)]
            if ids.tobytes() != b"".join(tokens.ids for _, tokens in pieces):
                yield f"the token ids of {name} are not the trace's"
                continue
            if row["experts"] != true_experts([tokens for _, tokens in pieces]):
                yield f"the routed experts of {name} are not the trace's"
            if not len(ids) == len(sampled) == len(loss) == len(logprobs):
                yield f"the columns of {name} differ in length"
                continue
            true_sampled, true_logprobs, start = np.zeros(len(ids), bool), np.zeros(len(ids), np.float32), 0
            true_constrained = np.zeros(len(ids), bool)
            for index, tokens in pieces:
                if tokens.logprobs and len(tokens.logprobs) == len(losses[index]):
                    body = slice(start + tokens.body_start, start + tokens.body_end)
                    true_sampled[body], true_logprobs[body] = ~_marked(tokens, tokens.forced), tokens.logprobs
                    true_constrained[body] = _marked(tokens, tokens.constrained)
                    losses[index] += loss[body]
                    if not _exclusion(trace, index) and not loss[body].any():
                        self.report.excluded_tokens["shared"] += int(true_sampled[body].sum())
                start += len(tokens.ids)
            if not np.array_equal(sampled, true_sampled):
                yield f"the sampled_mask of {name} is not the trace's"
            if not np.array_equal(constrained, true_constrained):
                yield f"the constrained_mask of {name} is not the trace's"
            if not np.array_equal(logprobs, true_logprobs):
                yield f"the logprobs of {name} are not the trace's"
            if (loss & ~true_sampled).any():
                yield f"{name} takes loss on tokens that were not sampled"
            elif np.array_equal(sampled, true_sampled):
                for column in check_signals(planned, trace, pieces, row):
                    yield f"the {column} of {name} are not those of its trace and its plan"
        for index, counts in losses.items():
            if reason := _exclusion(trace, index):
                if counts.any():
                    yield f"node {index} takes loss, though it is excluded ({reason})"
            elif wrong := counts[(counts != 1) & ~_marked(replies[index], replies[index].forced)].tolist():
                yield f"node {index} has {counted(len(wrong), 'sampled token')} taking loss {wrong[0]} times, not once"


def _fault(read: Callable[[], object]) -> Iterator[str]:
    try:
        read()
    except FarmError as error:
        yield str(error)


def _decoded(sizes: bytes | None) -> list[RankSize] | None:
    try:
        return msgspec.json.decode(sizes or b"", type=list[RankSize])
    except msgspec.DecodeError:
        return None


def _marked(tokens: Tokens, stretches: Iterable[Stretch]) -> NDArray[np.bool_]:
    """For each token of a reply's body, whether it is in one of `stretches`."""
    marks = np.zeros(tokens.body_end - tokens.body_start, bool)
    for stretch in stretches:
        marks[stretch.start : stretch.end] = True
    return marks


def _exclusion(trace: Trace, index: int) -> str | None:
    return trace.nodes[index].excluded or ("untrainable" if trace.untrainable else None)


def _check_references(trace: Trace) -> Iterator[str]:
    for index, node in enumerate(trace.nodes):
        if node.parent is not None and node.parent not in range(index):
            yield f"node {index} does not come after its parent"
        if node.message not in range(len(trace.messages)):
            yield f"node {index} points at no message"
        if node.call is not None and (node.call not in range(len(trace.calls)) or trace.calls[node.call].node != index):
            yield f"node {index} is not the reply of its call"
        if node.tokens and not 0 <= node.tokens.body_start <= node.tokens.body_end <= len(node.tokens.ids):
            yield f"the body of node {index} lies outside its tokens"
        if node.tokens and node.tokens.logprobs and node.call is None:
            yield f"node {index} has logprobs, yet no call sampled it"
    for number, call in enumerate(trace.calls):
        if call.node is not None and call.node not in range(len(trace.nodes)):
            yield f"call {number} points at no node"


def _check_calls(trace: Trace) -> Iterator[str]:
    for number, call in enumerate(trace.calls):
        if call.node is None:
            continue
        node = trace.nodes[call.node]
        if (reply := node.tokens) is None:
            if call.sampled_digest and not trace.untrainable:
                yield f"the tokens of call {number} are missing"
            continue
        prompt = [tokens.ids for index in trace.path(node.parent) if (tokens := trace.nodes[index].tokens)]
        prompt.append(reply.ids[: reply.body_start])
        sampled = body = reply.ids[reply.body_start : reply.body_end]
        if reply.forced:
            prompt += [body[stretch.start : stretch.end] for stretch in reply.forced]
            sampled = array("i", compress(body, ~_marked(reply, reply.forced)))
        if token_digest(prompt) != call.prompt_digest:
            yield f"the path to call {number} is not the prompt that the engine saw"
        if token_digest([sampled]) != call.sampled_digest:
            yield f"the reply of call {number} is not what the engine sampled"
        # Wrong counts and logprobs are the very things for which a reply is marked so.
        if trace.untrainable or node.excluded == "defective":
            continue
        stored, used = (sum(map(len, prompt)), len(sampled)), (call.usage.input_tokens, call.usage.output_tokens)
        if stored != used:
            yield f"call {number} has {stored} prompt and sampled tokens, but its usage says {used}"
        logprobs = np.asarray(reply.logprobs or ())
        if (len(logprobs) != len(body) or not np.isfinite(logprobs).all()) and (len(logprobs) or not node.excluded):
            yield f"call {number} lacks a finite logprob for each sampled token"
