"""Turns what a trainer or the command line asks to change into a message for the farm."""

import json
import os
from collections.abc import Mapping
from typing import Any

from rollout_farm.config.masking import masked
from rollout_farm.config.patches import leaves, set_key
from rollout_farm.documents import flaw_in
from rollout_farm.errors import ConfigError
from rollout_farm.store.exchange import Change


def change_of(settings: Mapping[str, Any], step: int | None) -> Change:
    if step is not None and (type(step) is not int or not 0 <= step < 2**63):
        raise ConfigError(f"a step is a whole number from 0, not {step!r:.80}")
    try:
        plain = json.loads(json.dumps(settings, default=_plain, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"a change holds only what a config file could: {error}") from None
    if flaw := flaw_in(plain):
        raise ConfigError(f"cannot send the change: {flaw}")
    patch: dict[str, Any] = {}
    for (dotted, *rest), value in leaves(plain) if isinstance(plain, dict) else ():
        set_key(patch, (*dotted.split("."), *rest), value)
    if not patch:
        raise ConfigError(f'a change is a dict of settings, such as {{"run.group_size": 8}}, not {settings!r:.80}')
    for (key, value), (_, stored) in zip(leaves(patch), leaves(masked(patch)), strict=True):
        if value != stored:
            raise ConfigError(
                f"{'.'.join(key)} may hold a key, and a change is stored as it is; put it in the config, and restart"
            )
    return Change(patch, step)


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else os.fspath(value)
