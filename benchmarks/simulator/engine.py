"""A model of one vLLM replica: continuous batching, chunked prefill, a prefix cache and preemption.

As in vLLM, requests start in order of arrival once their whole prompt fits, the newest gives way in a full cache,
and what no request holds is evicted oldest first, from its end. A stretch of pure decoding is one event.
"""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple


class Costs(NamedTuple):
    """Seconds for each of these. `Engine.work` counts them."""

    iteration: float
    prefill_token: float
    decode_token: float
    decode_context: float
    """A token that a sampled token attends to, and below one that a prompt's token does."""
    prefill_context: float


@dataclass(frozen=True)
class Hardware:
    cache_tokens: int
    block_tokens: int
    batch_tokens: int
    batch_requests: int
    costs: Costs


@dataclass(eq=False, slots=True)
class Request:
    """Requests of one `conversation` extend each other, and those of one `group` share their first `shared` tokens."""

    conversation: object
    group: object
    shared: int
    tokens: int
    """The prompt's at first, and at the end the reply's too."""
    to_sample: int
    computed: int = 0
    last_iteration: int | None = None
    """While it decodes. `tokens` and `to_sample` are then as they were when it began to."""
    preempted: bool = False


class Engine:
    """Call `advance` at the time `due`, which `submit` and `pause` may change."""

    def __init__(self, hardware):
        self.hardware = hardware
        self.due = math.inf
        self.waiting, self.running = deque(), {}
        self.used = 0
        """Tokens that running requests hold."""
        self.work = [0] * len(Costs._fields)
        self.busy_seconds = self.prompt_tokens = self.cached_tokens = self.preemptions = 0
        self.paused_seconds = self.rereading_seconds = self.paused_until = 0
        self._lost = {}
        """By conversation: how many of its own tokens were in the cache that new weights emptied."""
        self._free, self._free_tokens = OrderedDict(), 0
        self._sharers = {}
        self._reading = deque()
        self._endings, self._numbers = [], itertools.count()
        self._decoding = self._context = 0
        self._began = self._iterations = self._pace = 0
        self._chunks = []

    def submit(self, request, now):
        request.shared -= request.shared % self.hardware.block_tokens
        self.waiting.append(request)
        if self.due == math.inf:
            self._plan(now)
        elif self._iterations > 1 and len(self.waiting) == 1:
            self._iterations = min(int((now - self._began) / self._pace) + 1, self._iterations)
            self.due = self._began + self._iterations * self._pace

    def pause(self, now, seconds, keep_cache=False):
        """For new weights: requests stay, and all that was computed is lost unless the cache is kept."""
        if self._iterations:
            self._iterations, self._chunks = min(int((now - self._began) / self._pace), self._iterations - 1), []
            self._account(now)
        if not keep_cache:
            while self.running:
                self._preempt()
            self._lost |= self._free
            self._free.clear()
            self._free_tokens = 0
        self.paused_seconds += seconds
        self.due = self.paused_until = now + seconds

    def advance(self):
        """Gives the requests that have ended."""
        now, ended = self.due, []
        self._account(now)
        endings, iteration = self._endings, self.work[0]
        while endings and endings[0][0] <= iteration:
            last, _, request = heapq.heappop(endings)
            if request.last_iteration == last:
                self._release(request)
                ended.append(request)
        self._plan(now)
        return ended

    def _account(self, now):
        count, work, decoding = self._iterations, self.work, self._decoding
        if not count:
            return
        self.busy_seconds += now - self._began
        work[0] += count
        work[2] += count * decoding
        work[3] += count * (self._context + decoding * (count - 1) / 2)
        self._context += count * decoding
        self.used += count * decoding
        for request, tokens in self._chunks:
            work[1] += tokens
            work[4] += tokens * (request.computed + tokens / 2)
            request.computed += tokens
            if request.computed == request.tokens:
                self._reading.popleft()
                self._begin_decoding(request)
        self._iterations, self._chunks = 0, []

    def _begin_decoding(self, request):
        """The iteration that ends a prompt samples the first token."""
        request.tokens, request.to_sample = request.tokens + 1, request.to_sample - 1
        request.last_iteration = self.work[0] + request.to_sample
        heapq.heappush(self._endings, (request.last_iteration, next(self._numbers), request))
        self._decoding += 1
        self._context += request.tokens
        self.used += 1

    def _plan(self, now):
        hardware, costs, short = self.hardware, self.hardware.costs, False
        while self.used + self._decoding > hardware.cache_tokens:
            self._preempt()
            self.preemptions += 1
            short = True
        budget, seconds = hardware.batch_tokens - self._decoding, 0
        while budget > 0 and (len(self._chunks) < len(self._reading) or (self.waiting and not short and self._admit())):
            request = self._reading[len(self._chunks)]
            tokens = min(request.tokens - request.computed, budget)
            self._chunks.append((request, tokens))
            budget -= tokens
            seconds += tokens * (costs.prefill_token + costs.prefill_context * (request.computed + tokens / 2))
        if not self.running:
            self.due = math.inf
            return
        count, decoding = 1, self._decoding
        if not self._chunks:
            room = (hardware.cache_tokens - self.used) // decoding
            count = max(min(self._endings[0][0] - self.work[0], room), 1)
        context = self._context + decoding * (count - 1) / 2
        self._pace = seconds + costs.iteration + costs.decode_token * decoding + costs.decode_context * context
        self._began, self._iterations, self.due = now, count, now + count * self._pace

    def _admit(self):
        request, hardware, free = self.waiting[0], self.hardware, self._free
        held = request.group in self._sharers
        needed = request.tokens - (request.shared if held else 0)
        if self.used + self._decoding + needed > hardware.cache_tokens or len(self.running) >= hardware.batch_requests:
            return False
        if self.used + self._free_tokens > hardware.cache_tokens:
            self._evict()
        common, own = free.pop(request.group, 0), free.pop(request.conversation, 0)
        self._free_tokens -= common + own
        found = request.shared + own if held or common == request.shared else common
        found = min(found, request.tokens - 1)
        request.computed = found - found % hardware.block_tokens
        if request.conversation in self._lost:
            self._count_rereading(request.computed, request.shared + self._lost.pop(request.conversation))
        if not request.preempted:
            self.prompt_tokens += request.tokens
            self.cached_tokens += request.computed
        self.used += needed
        self._sharers[request.group] = self._sharers.get(request.group, 0) + 1
        self.running[self.waiting.popleft()] = None
        self._reading.append(request)
        return True

    def _count_rereading(self, start, end):
        costs = self.hardware.costs
        each = costs.iteration / self.hardware.batch_tokens + costs.prefill_token
        self.rereading_seconds += max(end - start, 0) * (each + costs.prefill_context * (start + end) / 2)

    def _preempt(self):
        request = next(reversed(self.running))
        if request.last_iteration is None:
            self._reading.pop()
        self._release(request)
        request.preempted = True
        self.waiting.appendleft(request)

    def _release(self, request):
        if self.used + self._free_tokens > self.hardware.cache_tokens:
            self._evict()
        del self.running[request]
        if request.last_iteration is not None:
            left = request.last_iteration - self.work[0]
            request.tokens += request.to_sample - left
            request.to_sample, request.computed, request.last_iteration = left, request.tokens - 1, None
            self._decoding -= 1
            self._context -= request.tokens
        self.used -= request.tokens - request.shared
        self._keep(request.conversation, max(request.computed - request.shared, 0))
        self._sharers[request.group] -= 1
        if not self._sharers[request.group]:
            del self._sharers[request.group]
            self.used -= request.shared
            self._keep(request.group, min(request.computed, request.shared))

    def _keep(self, key, tokens):
        self._free[key] = tokens
        self._free_tokens += tokens

    def _evict(self):
        free = self._free
        while free and (excess := self.used + self._free_tokens - self.hardware.cache_tokens) > 0:
            key = next(iter(free))
            lost = min(free[key], excess)
            self._free_tokens -= lost
            free[key] -= lost
            if not free[key]:
                del free[key]
