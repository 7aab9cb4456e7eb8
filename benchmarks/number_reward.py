"""Checks `number` on every solution of a GSM8K file, written in the styles that models use.

python benchmarks/number_reward.py test.jsonl [--reward math]
"""

import argparse
import json
import re
import time
from pathlib import Path

from rollout_farm.tasksets import answers
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Trace

STYLES = (
    "#### {plain}",
    "So the result is $\\boxed{{{latex}}}$.",
    "The answer is {grouped}.",
    "**Final answer: {plain}** (after 3 steps, checked 2 times)",
    "Therefore, it comes to **${grouped}** in all.",
    "\\[\n\\boxed{{{latex} \\text{{ units}}}}\n\\]",
    "Answer: {plain}\n\nTell me if step 2 is unclear.",
    "{plain}",
)
HEDGES = ("The answer is {} or {}.", "\\boxed{{{}}} \\boxed{{{}}}", "#### {}\n#### {}", "It is {}, or maybe {}.")


def written(style: str, number: int) -> str:
    return style.format(plain=number, grouped=f"{number:,}", latex=f"{number:,}".replace(",", "{,}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--reward", choices=("number", "math"), default="number")
    arguments = parser.parse_args()
    reward, started = getattr(answers, arguments.reward), time.process_time()
    counts = {kind: [0, 0] for kind in ("right", "changed", "hedged")}
    for line in arguments.file.read_text().splitlines():
        row = json.loads(line)
        work, _, answer = re.sub(r"<<.*?>>", "", row["answer"]).rpartition("####")
        right = int(answer.replace(",", ""))
        task = Task(id="-", prompt=row["question"], answer=str(right))
        endings = [("right", written(style, right)) for style in STYLES]
        endings += [("changed", written(style, wrong)) for style in STYLES for wrong in (right + 1, -right or 7)]
        endings += [
            ("hedged", hedge.format(*two)) for hedge in HEDGES for two in ((right, right + 1), (right + 1, right))
        ]
        for kind, ending in endings:
            paid = reward(task, Trace.of(Message.of("assistant", work + ending)))
            counts[kind][0] += paid
            counts[kind][1] += 1
            if paid != (kind == "right"):
                print(f"{kind}, but {'paid' if paid else 'not paid'}: {(work + ending)[-160:]!r}")
    for kind, (paid, total) in counts.items():
        print(f"{kind}: {paid:,} of {total:,} paid")
    print(f"{(time.process_time() - started) / sum(total for _, total in counts.values()) * 1000:.2f} ms a reply")


if __name__ == "__main__":
    main()
