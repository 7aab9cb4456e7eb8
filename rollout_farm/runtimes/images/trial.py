"""Tries a task's images on this node, for a user who wants to know before a run."""

import asyncio

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.runtimes.base import Owner, Runtime
from rollout_farm.runtimes.images.pulling import check_login
from rollout_farm.runtimes.images.registries import Reference, Registries, login_for
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.runtimes.spec import SandboxSpec


async def try_images(runtime: Runtime, spec: SandboxSpec, owner: Owner) -> str | None:
    """What is wrong and how to mend it, or None. A rate limit is reported, and not waited out.

    The logins are tried even if the node has the images already. `spec` has been through `runtime.resolve`.
    """
    try:
        if isinstance(runtime, IsolatedRuntime) and not runtime.is_remote:
            await asyncio.to_thread(_check_logins, runtime.registries, spec.image)
        async with runtime.keep_images(spec, owner):
            return None
    except Failure as failure:
        return failure.message
    except ConfigError as error:
        return str(error)


def _check_logins(registries: Registries, image: str | None) -> None:
    hosts = [*registries, *(mirror.partition("/")[0] for each in registries.values() for mirror in each.mirrors)]
    if image and not image.startswith(("dir:", "archive:")):
        hosts.append(Reference.of(image).host)
    for host in dict.fromkeys(hosts):
        if login := login_for(host, registries):
            check_login(host, login)
