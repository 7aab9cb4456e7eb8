"""Cuts a trace into branches, and gives each reply's loss to exactly one of them."""

from dataclasses import dataclass

from rollout_farm.trace.trace import Trace


@dataclass(frozen=True, slots=True)
class Branch:
    index: int
    nodes: list[int]
    trained: frozenset[int]
    """The replies that take loss here: those with logprobs that are not excluded, and are in no earlier branch."""
    num_tokens: int
    num_loss_tokens: int


def branches(trace: Trace) -> list[Branch]:
    found: list[Branch] = []
    seen: set[int] = set()
    for leaf in trace.leaves:
        path = trace.path(leaf)
        trained, num_tokens, num_loss_tokens = set(), 0, 0
        for index in path:
            node = trace.nodes[index]
            if node.tokens is None:
                continue
            num_tokens += len(node.tokens.ids)
            if node.tokens.logprobs and not (node.excluded or trace.untrainable or index in seen):
                trained.add(index)
                num_loss_tokens += len(node.tokens.logprobs) - node.tokens.num_forced
        seen.update(path)
        found.append(Branch(len(found), path, frozenset(trained), num_tokens, num_loss_tokens))
    return found
