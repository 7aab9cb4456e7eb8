"""Sandboxes as containers of a Docker or Podman engine on this node."""

from rollout_farm.runtimes.docker.runtime import Docker

__all__ = ["Docker"]
