"""One trace while it is open: every call of one agent in one attempt passes through `Recording.answer`."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import xxhash

from rollout_farm.dialects.base import Dialect, Reply, Request
from rollout_farm.dialects.sse import Send
from rollout_farm.dialects.writing import settled
from rollout_farm.engines.routing import Route
from rollout_farm.engines.settings import Sampling
from rollout_farm.engines.wire import RequestEncoder
from rollout_farm.errors import ApiError, Failure, Unexplained, describe
from rollout_farm.proxy.allowance import Allowance
from rollout_farm.proxy.controls import answer_with_controls
from rollout_farm.proxy.hints import read_hint
from rollout_farm.proxy.replay import Replay
from rollout_farm.proxy.rewriting import RewrittenResults, Rules
from rollout_farm.proxy.settings import ProxySettings
from rollout_farm.proxy.side_calls import SideCalls
from rollout_farm.proxy.turns import Answerer, Question, Turn, after_prefill
from rollout_farm.trace.calls import Call, CallKind, SamplingParams, overruled_settings
from rollout_farm.trace.graph import Graph, Position
from rollout_farm.trace.messages import Message, Tools, in_call_order
from rollout_farm.trace.outcome import Identity
from rollout_farm.trace.secrets import Secrets
from rollout_farm.trace.trace import Cause, Stop, Tokens, Trace

_REPLAYABLE = 8

Observer = Callable[["Recording", Sequence[Message]], None]
"""Is told of a trace's messages as they are sent and answered."""


@dataclass(frozen=True, slots=True)
class Terms:
    """What holds for a trace from its first call to its last."""

    answerer: Answerer
    settings: ProxySettings
    sampling: Sampling | None
    rules: Rules
    max_turns: int | None
    max_tokens: int | None
    supervised: bool = True
    """Whether a rollout of ours runs the agent. Then we chose its model's name, and an engine fault ends it."""
    shares_key: bool = False
    """Whether the model's own commands can get at the key, and so make calls by hand."""
    secrets: Secrets | None = None
    """Values to mask in whatever the agent sends."""
    consults: bool = False
    """Whether the calls are those of a judge or the like, whose prompts may quote the agent."""
    trains: bool = False
    """Whether replies are sampled to be trained on, so that under top_p or top_k they need their kept ids."""
    role: str = "policy"
    """Which of the config's models `answerer` is, as in `Trace.model`."""


@dataclass(frozen=True, slots=True)
class RecordedReply:
    """A recorded reply, ready to send."""

    reply: Reply
    node: int
    id: str | None = None
    """This, `body` and `tail` are as in `Turn`. They are None if a rule changed the reply."""
    body: bytes | None = None
    tail: bytes | None = None


class Recording:
    def __init__(
        self, identity: Identity, key: str, terms: Terms, seed: int | None = None, replay: Replay | None = None
    ) -> None:
        self.identity, self.key, self.terms, self.replay = identity, key, terms, replay
        self.trace = replay.trace if replay else Trace(id="")
        self.trace.id, self.trace.history, self.trace.model = identity.trace_id, terms.settings.history, terms.role
        self.model = (replay and replay.prefix.model) or terms.answerer.name
        """The name that the agent is told."""
        self.allowance = Allowance(terms.max_turns, terms.max_tokens)
        self.allowance.take_over(self.trace.calls)
        self.route = Route(identity.group_id)
        self.gate: Callable[[], Awaitable[bool]] | None = None
        """Asked before each turn after the first; true stops the agent."""
        self.observer: Observer | None = None
        self.park: Callable[[Identity, Tokens | None], Awaitable[None]] | None = None
        """Awaited before a sampled reply is recorded."""
        self.write_ahead: Callable[[Identity], Awaitable[None]] | None = None
        """Awaited before a sampled reply leaves."""
        self.ended = asyncio.Event()
        self.failure: Failure | None = None
        self.refusal: ApiError | None = None
        """Why the latest call was refused, if it was."""
        self.gave_up_after = 0.0
        """The seconds after which the agent hung up on the engine, if it has had no reply since."""
        self.gave_up_in_outage = False
        self.largest_request = 0
        """The size in bytes of the largest request that was answered."""
        self._seeds = _seeds(seed, {call.sampling.seed for call in self.trace.calls})
        self._side_calls = SideCalls(self.trace, self.model if terms.supervised else None)
        self._task_prompt = _opening(replay.first_prompt if replay else [])
        self._cut_short = False
        self._graph = Graph(self.trace)
        self._encoder = RequestEncoder()
        self._results = RewrittenResults(terms.rules)
        self._dialects: dict[type[Dialect], Dialect] = {}
        self._threads: dict[str, CallKind] = {}
        self._recent_replies: dict[bytes, RecordedReply] = {}
        self._unanswered: list[Message] = []

    @property
    def overflowed(self) -> bool:
        return self.refusal is not None and self.refusal.kind == "overflow"

    def dialect(self, kind: type[Dialect]) -> Dialect:
        if kind not in self._dialects:
            self._dialects[kind] = kind()
        return self._dialects[kind]

    def relays(self, request: Request) -> bool:
        """Whether the provider's own stream is passed on as it arrives. Rules and replays need a call whole."""
        rules = self.terms.rules
        return self.terms.answerer.relays(request) and not (rules.touch_replies or rules.touch_results or self.replay)

    async def count(self, request: Request, headers: Mapping[str, str]) -> int:
        return await self.terms.answerer.count(self._question(request, headers))

    async def answer(self, request: Request, headers: Mapping[str, str], send: Send | None) -> RecordedReply:
        """Get a reply and record it. Only an ApiError comes out, which is for the agent to see."""
        hint = read_hint(headers)
        # The same body may be sent twice on purpose, so only a client that says it is retrying gets the same reply.
        body = xxhash.xxh3_128_digest(request.body)
        if (earlier := self._recent_replies.pop(body, None)) and hint.retry:
            self._recent_replies[body] = earlier
            self.mark_delivered(earlier, True)
            return earlier

        call = Call(request.dialect, hint.kind, SamplingParams(), time.time())
        try:
            self._side_calls.note(call, request)
            if not (answer := self.replay and await self._replayed(self.replay, request, hint.thread, call.kind)):
                answer = await self._sampled(
                    self._question(request, headers, send, next(self._seeds)), hint.thread, call
                )
        except ApiError as refusal:
            self.note_refusal(refusal, call.kind)
            raise
        except Exception as error:
            raise self.fail(error) from error
        if self.observer:
            self.observer(self, [self.masked(answer.reply).message])
        if self.replay and (renamed := self.replay.for_agent(answer.reply.message)) is not answer.reply.message:
            answer = RecordedReply(msgspec.structs.replace(answer.reply, message=renamed), answer.node)
        self.largest_request = max(self.largest_request, len(request.body))
        self._recent_replies[body] = replace(answer, tail=None)
        if len(self._recent_replies) > _REPLAYABLE:
            del self._recent_replies[next(iter(self._recent_replies))]
        return answer

    def mark_delivered(self, answer: RecordedReply, delivered: bool) -> None:
        node = self.trace.nodes[answer.node]
        if node.excluded in (None, "undelivered"):
            node.excluded = None if delivered else "undelivered"

    def note_refusal(self, refusal: ApiError, kind: CallKind) -> None:
        if kind != "side" and not self.ended.is_set():
            self.refusal = refusal

    def masked(self, reply: Reply) -> Reply:
        """`reply` with secrets masked. The model may have guessed one, or been shown it in disguise."""
        if not (secrets := self.terms.secrets) or (message := secrets.mask_message(reply.message)) is reply.message:
            return reply
        return msgspec.structs.replace(reply, message=message)

    def fail(self, error: Exception) -> ApiError:
        """End the trace, so that what the agent makes of this fault is not scored. Gives what to tell the agent."""
        # Unless the machine itself is in trouble, the agent's text may be what made our code raise.
        kind = Failure if isinstance(error, OSError | MemoryError) else Unexplained
        failure = error if isinstance(error, Failure) else kind("proxy", describe(error))
        if self.terms.supervised:
            self.end("failed", failure)
        return ApiError("unavailable", str(failure))

    def end(self, stop: Stop, failure: Failure | None = None) -> None:
        """Refuse all further calls. The first reason stands."""
        if not self.ended.is_set():
            self.trace.stop, self.failure = ("max_tokens" if self._cut_short and stop != "failed" else stop), failure
            self.ended.set()

    def transcript(self) -> Trace:
        """The trace so far, without tokens."""
        self.trace.unanswered = [self._graph.intern(message) for message in self._unanswered]
        return (self.replay.so_far() if self.replay else self.trace).without_tokens()

    def add_conversation(self, messages: list[Message]) -> None:
        """Record what a harness without a model was asked, and what it answered."""
        if secrets := self.terms.secrets:
            messages = [secrets.mask_message(message) for message in messages]
        self._graph.add_prompt(Position(Tools(), [], [], messages), None, None)
        if self.observer:
            self.observer(self, messages)

    async def _sampled(self, question: Question, thread: str, call: Call) -> RecordedReply:
        if self.observer:
            self.observer(self, question.position.new)
        tokens = question.sampling.max_tokens or self.terms.answerer.safe_max_tokens
        await self._admit(question.position.new, call.kind, tokens)
        if (left := self.allowance.tokens_left) is not None and left < tokens:
            question = replace(question, sampling=msgspec.structs.replace(question.sampling, max_tokens=left))
        with self.allowance.call(call, tokens):
            answer = self._record(question, thread, call, await self._ask(question, call))
            try:
                if self.write_ahead:
                    await self.write_ahead(self.identity)
            except asyncio.CancelledError:
                self.mark_delivered(answer, False)
                raise
            return answer

    async def _replayed(self, replay: Replay, request: Request, thread: str, kind: CallKind) -> RecordedReply | None:
        """The recorded reply, unless the model is to answer."""
        messages = in_call_order(self._results.apply(request.messages))
        prefill = messages[-1] if request.prefill else None
        recorded = await replay.find(messages[:-1] if prefill else messages, request.tools, kind)
        if recorded is None:
            await replay.pause(kind, self.ended)
            return None
        # Stop conditions may keep something in the attempt's state.
        if await self._halts(recorded.prompt[recorded.replied :], recorded.call.kind, recorded.turn):
            raise replay.failure("a stop condition holds")
        self._refuse_if_ended()
        self._branch_cause(recorded.call.kind, thread)
        self._note_answered(recorded.call.kind)
        reply, node = replay.play(recorded)
        return RecordedReply(after_prefill(prefill, reply), node)

    def _question(
        self, request: Request, headers: Mapping[str, str], send: Send | None = None, seed: int | None = None
    ) -> Question:
        terms = self.terms
        for tool in request.hosted_tools:
            if not tool.startswith(terms.settings.hosted_tools):
                raise ApiError("invalid", f"the provider-hosted tool {tool!r} is not in proxy.hosted_tools", "tools")
        messages, tools = in_call_order(self._results.apply(request.messages)), request.tools
        edited = bool(self._results.originals)
        if self.replay:
            (messages, tools), edited = self.replay.for_model(messages, tools), True
        if not terms.consults and not any(call.node is not None and call.kind != "side" for call in self.trace.calls):
            self._task_prompt |= _opening(messages)
        sampling = terms.sampling.over(request.sampling) if terms.sampling else request.sampling
        if seed is not None:
            sampling = msgspec.structs.replace(sampling, seed=seed)
        position = self._graph.locate(messages, tools)
        send = send if self.relays(request) else None
        return Question(
            request,
            headers,
            self.trace,
            position,
            sampling,
            self.route,
            self._encoder,
            edited,
            send,
            self._task_prompt,
            terms.trains,
        )

    async def _halts(self, new: list[Message], kind: CallKind, turns: int | None = None) -> bool:
        """Whether a stop condition forbids the call that adds `new`."""
        if kind != "main" or self.ended.is_set():
            return False
        last_reply = max((at for at, message in enumerate(new) if message.role == "assistant"), default=-1)
        self._unanswered = new[last_reply + 1 :]
        return bool(self.gate and (self.trace.num_turns if turns is None else turns) and await self.gate())

    async def _admit(self, new: list[Message], kind: CallKind, tokens: int) -> None:
        if await self._halts(new, kind):
            self.end("condition")
        if stop := await self.allowance.exhausted(kind, tokens):
            self.end(stop)
        self._refuse_if_ended()

    def _refuse_if_ended(self) -> None:
        if self.ended.is_set():
            raise ApiError("invalid", f"this rollout has ended ({self.trace.stop})")

    async def _ask(self, question: Question, call: Call) -> Turn:
        terms, started = self.terms, time.monotonic()
        try:
            if terms.supervised:
                turn = await answer_with_controls(
                    terms.answerer, question, shares_key=terms.shares_key, consults=terms.consults
                )
            else:
                turn = await terms.answerer.answer(question)
        except asyncio.CancelledError:
            if call.kind != "side":
                self.gave_up_after = time.time() - call.started
                self.gave_up_in_outage = terms.answerer.held_up_since(started)
            raise
        except (ApiError, Failure) as error:
            if not self.ended.is_set():
                call.sampling, call.seconds, call.error = question.sampling, time.time() - call.started, str(error)
                self.trace.calls.append(call)
            raise
        if self.park and not self.ended.is_set():
            await self.park(self.identity, turn.tokens)
        # A reply that comes after the end would reach nobody, and may come after the seal.
        self._refuse_if_ended()
        return turn

    def _record(self, question: Question, thread: str, call: Call, turn: Turn) -> RecordedReply:
        trace, graph, request, reply = self.trace, self._graph, question.request, turn.reply
        delivered = self.terms.rules.reply(reply.message) if self.terms.rules.touch_replies else reply.message
        cause = self._branch_cause(call.kind, thread)
        parent = graph.add_prompt(turn.position, turn.pieces, cause, self._results.originals)
        stored = self.masked(reply).message
        tokens = turn.tokens if stored is reply.message else None
        call.node = graph.add_reply(turn.position, parent, len(trace.calls), stored, tokens, cause)
        call.sampling, call.seconds = turn.sampling, time.time() - call.started
        call.finish, call.usage, call.prompt_digest = reply.finish, reply.usage, turn.prompt_digest
        call.malformed_calls = _malformed_calls(reply.message, request.tools)
        call.sampled_digest, call.template_args = turn.sampled_digest if tokens else "", turn.template_args
        call.overruled = overruled_settings(request.sampling, turn.sampling) | dict(turn.overruled)
        trace.calls.append(call)
        trace.untrainable = trace.untrainable or turn.defect
        trace.nodes[call.node].excluded = "defective" if turn.defect else "side_call" if call.kind == "side" else None
        self.allowance.spend(reply.usage.output_tokens)
        self._cut_short |= reply.finish == "length" and self.allowance.tokens_left == 0
        self._note_answered(call.kind)

        if delivered is reply.message:
            if tokens is not turn.tokens:  # They spell a secret. Its masked text gets tokens when a request repeats it.
                graph.replace_reply(turn.position, stored)
            return RecordedReply(turn.continuation(reply), call.node, turn.id, turn.body, turn.tail)
        rewritten = msgspec.structs.replace(reply, message=delivered, finish=settled(reply.finish, delivered))
        graph.replace_reply(turn.position, self.masked(rewritten).message)
        return RecordedReply(turn.continuation(rewritten), call.node)

    def _note_answered(self, kind: CallKind) -> None:
        if kind != "side":
            self.refusal, self.gave_up_after, self.gave_up_in_outage = None, 0.0, False
        if kind == "main":
            self._unanswered = []

    def _branch_cause(self, kind: CallKind, thread: str) -> Cause | None:
        """Why this call begins a branch, should it begin one, as far as the harness has told us."""
        if kind == "side":
            return "side_call"
        before, self._threads[thread] = self._threads.get(thread), kind
        if "compaction" in (kind, before):
            return "compaction"
        return "subagent" if kind == "subagent" and (before is None or not thread) else None


def _seeds(seed: int | None, used: set[int | None]) -> Iterator[int | None]:
    """One for each call. Leaving out those of replayed calls gives the ones that an unbroken play would have had."""
    if seed is None:
        return itertools.repeat(None)
    every = (xxhash.xxh3_64_intdigest(b"%d" % number, seed) >> 33 for number in itertools.count())
    return (each for each in every if each not in used)


def _opening(messages: list[Message]) -> set[bytes]:
    return {message.digest for message in itertools.takewhile(lambda message: message.role != "tool", messages)}


def _malformed_calls(reply: Message, tools: Tools) -> int:
    known = {tool.name for tool in tools.items} if reply.tool_calls else set()
    return sum(call.name not in known or not _is_object(call.arguments) for call in reply.tool_calls)


def _is_object(json: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(json), dict)
    except (ValueError, RecursionError):
        return False
