"""Tells a hung replica from one that is idle, busy or paused. No sockets and no clock."""

_SIGNS_OF_WORK = (
    "vllm:prompt_tokens_total",
    "vllm:generation_tokens_total",
    "vllm:iteration_tokens_total_count",
    "vllm:kv_cache_usage_perc",  # The only one that moves during a long prefill.
)


class Health:
    """vLLM's /health stays 200 while its engine is stuck, and its gauges stop too. So a quiet replica gets a probe."""

    def __init__(self, hang_timeout: float, reload_timeout: float) -> None:
        self.quiet = 0.0
        """Seconds since the last sign of life."""
        self._hang_timeout = hang_timeout
        self._reload_timeout = reload_timeout
        self._counters: list[str] = []
        self._paused = False

    def observe(self, seconds: float, metrics: str | None, paused: bool | None, probe_answered: bool) -> None:
        """`seconds` have passed since the last look. None stands for a question that got no answer."""
        counters = [line for line in (metrics or "").splitlines() if line.startswith(_SIGNS_OF_WORK)] or self._counters
        if paused or probe_answered or counters != self._counters or (self._paused and paused is False):
            self.quiet = 0.0
        else:
            # A long gap may be a stall of the watcher's own, so no single look can condemn a replica.
            self.quiet += min(seconds, self._hang_timeout / 4)
        self._counters = counters
        self._paused = self._paused if paused is None else paused

    @property
    def wants_probe(self) -> bool:
        return self.quiet >= self._hang_timeout / 4

    @property
    def hung(self) -> bool:
        # While vLLM loads weights, it does not even say that it is paused.
        return self.quiet >= (self._reload_timeout if self._paused else self._hang_timeout)
