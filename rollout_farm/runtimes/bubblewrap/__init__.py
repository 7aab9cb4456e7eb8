"""Sandboxes as namespaces over an image or the node's system folders, with throw-away writes and no daemon."""

from rollout_farm.runtimes.bubblewrap.runtime import Bubblewrap

__all__ = ["Bubblewrap"]
