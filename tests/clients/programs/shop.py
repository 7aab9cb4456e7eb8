"""What the Python programs share. Each is given its jobs as JSON, and prints what its client returned for each."""

import json
import sys

from pydantic import BaseModel

JOBS = json.loads(sys.argv[1])
QUESTION = "How many plums are there?"


class Count(BaseModel):
    fruit: str
    number: int


def stock(fruit: str) -> str:
    """Says how many of a fruit are in stock."""
    return f"{fruit}: 4711"


def report(**programs):
    results = {name: program(**JOBS[name]) for name, program in programs.items()}
    print(json.dumps({name: dict(got) if isinstance(got, Count) else got for name, got in results.items()}))
