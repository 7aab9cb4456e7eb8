"""Puts the `spent` and `spent_on` of a summary or a status into words."""

import math
from collections.abc import Iterable, Mapping
from typing import Any


def in_dollars(amount: float) -> str:
    """To the cent, or to two digits where a cent is too coarse."""
    return f"${amount:,.{max(2, 1 - math.floor(math.log10(amount))) if amount else 2}f}"


def unpriced(spent_on: Iterable[Mapping[str, Any]]) -> list[str]:
    return sorted(
        {row["model"] or "calls that an earlier release stored" for row in spent_on if row["dollars"] is None}
    )


def describe_dollars(report: Mapping[str, Any]) -> str | None:
    """Such as "$3.10 (big $3.00, small $0.10)". None for a run without prices."""
    if (total := report.get("spent", {}).get("dollars")) is None:
        return None
    models: dict[str, float] = {}
    for row in report["spent_on"]:
        if row["dollars"] is not None:
            models[row["model"]] = models.get(row["model"], 0) + row["dollars"]
    words, missing = in_dollars(total), unpriced(report["spent_on"])
    if len(models) > 1:
        dearest_first = sorted(models, key=lambda model: -models[model])
        words += f" ({', '.join(f'{model} {in_dollars(models[model])}' for model in dearest_first)})"
    return f"{words}; there is no price for {', '.join(missing)}" if missing else words
