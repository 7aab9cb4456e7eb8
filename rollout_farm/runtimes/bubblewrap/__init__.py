"""Sandboxes as namespaces over an unpacked image, with a throw-away overlay and no daemon."""

from rollout_farm.runtimes.bubblewrap.runtime import Bubblewrap

__all__ = ["Bubblewrap"]
