"""The Compare page: the command's table, and below it the tasks of one of its blocks."""

from collections.abc import Mapping
from typing import Any

from rollout_farm.errors import ConfigError
from rollout_farm.view.compare.intervals import SAME
from rollout_farm.view.compare.pairing import Block, Entry, blocks_of
from rollout_farm.view.compare.sides import sides_of
from rollout_farm.view.compare.table import cells, compare
from rollout_farm.view.index import Index
from rollout_farm.view.query import Query, choice, number, page_of

_KINDS = ("better", "worse", "same", "failing", "unpaired")


def compare_page(indexes: Mapping[str, Index], query: Query) -> dict[str, Any]:
    """`indexes` is by the id that a run has in addresses."""
    if len(indexes) < 2:
        raise ConfigError("to compare runs, name them all: rollout-farm view RUN RUN ...")
    asked = (number(query, f"version_{id}") for id in indexes)
    sides = sides_of(list(indexes.values()), [None if each is None else int(each) for each in asked])
    ids, by_id = dict(zip(sides, indexes, strict=True)), bool(query.get("by_id"))
    found = compare(sides, by_id)
    headings, lines = cells(found["results"])
    # In the order of the results, which end with those over all blocks.
    entries = [(block, entry) for block in blocks_of(sides, by_id) for entry in block.entries]
    links = [{"taskset": block.taskset, "harness": entry.harness, "with": ids[entry.side]} for block, entry in entries]
    found |= {"headings": headings, "lines": lines, "links": links}
    if not entries:
        return found
    wanted = {key: query.get(key, "") for key in links[0]}
    compared = (at for at, (block, entry) in enumerate(entries) if entry is not block.entries[0])
    chosen = links.index(wanted) if wanted in links else next(compared, 0)
    block, entry = entries[chosen]
    columns = [{"run": ids[each.side], "name": each.side.name, "harness": each.harness} for each in block.entries]
    return found | {"chosen": chosen, "columns": columns} | _tasks(block, entry, query)


def _tasks(block: Block, entry: Entry, query: Query) -> dict[str, Any]:
    """Every task of the block, with the change from the baseline to `entry`. The largest come first."""
    first, changed = block.entries[0].scores, block.changed(entry)
    paired = block.paired()[block.entries.index(entry)]
    rows: list[dict[str, Any]] = []
    for id in sorted({id for each in block.entries for id in each.scores}, key=lambda id: (len(id), id)):
        before, now = first.get(id), entry.scores.get(id)
        change = (now.mean or 0) - (before.mean or 0) if before and now and id in paired else None
        if change is None:
            kind = "failing" if before and before.rewards and now and now.failed and not now.rewards else "unpaired"
        else:
            kind = "better" if change > SAME else "worse" if change < -SAME else "same"
        rows.append({"task_id": id, "change": change, "kind": kind, "changed": id in changed})
    rows.sort(key=lambda row: (row["kind"] != "failing", row["change"] is None, -abs(row["change"] or 0)))
    kinds = {"all": rows} | {kind: [row for row in rows if row["kind"] == kind] for kind in _KINDS}
    shown = kinds[choice(query, "show", kinds)]
    part, place = page_of(query, len(shown))
    return place | {
        "rows": [row | {"scores": [_score(each, row["task_id"]) for each in block.entries]} for row in shown[part]],
        "counts": {kind: len(each) for kind, each in kinds.items()},
    }


def _score(entry: Entry, task: str) -> dict[str, Any] | None:
    if (score := entry.scores.get(task)) is None:
        return None
    return {"mean": score.mean, "failed": score.failed, "rollouts": score.rollouts}
