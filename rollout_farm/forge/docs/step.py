"""The `docs` step: index the documents, sample passages, and keep the questions that need them."""

import heapq
import os
import sqlite3
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean
from typing import Any

import xxhash
from pydantic import Field, PositiveInt

from rollout_farm.errors import ConfigError, RunError, StorageError, counted
from rollout_farm.forge.docs.questions import Questions
from rollout_farm.forge.docs.reading import files_in, passages, read_document
from rollout_farm.forge.item_taskset import Dropped, ItemResult
from rollout_farm.forge.output import StepOutput, describe_drops
from rollout_farm.forge.runner import Runner
from rollout_farm.forge.step import Step
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.corpus.index import Passage, reading, write_index
from rollout_farm.tasksets.corpus.matching import words


class Docs(Step):
    path: ConfigPath
    """The folder of documents. It is read at any depth, without its hidden files."""
    include: tuple[str, ...] = ("*",)
    """Only paths that match one of these patterns, such as "manuals/*.pdf", are read."""
    encoding: str | None = None
    """The encoding of the text files. Without it, the encoding is detected."""
    passage_characters: int = Field(1500, ge=100, le=16_000)
    """A passage has at most this many characters. Cuts fall between paragraphs or sentences where they can."""
    count: PositiveInt = 100
    """This many passages get a question, of which fewer are kept. Every document gives one passage before any gives
    two. Raise it to add to a finished folder.
    """
    writer: str | None = None
    """The model that writes the questions, as a name among `[models]`. By default it is `[model]`."""
    checker: str | None = None
    """The model that answers each question. By default it is the writer."""
    guidance: str = ""
    """Use this text to tell the writer what kind of questions you want."""
    max_tokens: PositiveInt = 1024
    """Each reply of the writer and the checker may have this many tokens."""

    async def forge(self, runner: Runner, output: StepOutput) -> None:
        if not self.path.is_dir():
            raise ConfigError(f"forge.docs.path: {self.path} is not a folder")
        keys = self.model_dump(include={"writer", "guidance", "max_tokens"})
        keys["checker"] = self.checker or self.writer
        # The index takes its place only with the questions, so a refused resume leaves the earlier pair as it was.
        index = output.folder / ".corpus.partial"
        try:
            index.unlink(missing_ok=True)
            write_index(index, self._passages(output))
            items = _sample(index, self.count, runner.config(tasksets=None, judges=None).run.seed)
            if not items:
                skipped = describe_drops(output.dropped) or "no file matches `include`"
                raise ConfigError(f"forge.docs.path: there is no text to read in {self.path} ({skipped})")
            documents = counted(output.details["documents"], "document")
            runner.say(f"read {counted(output.details['passages'], 'passage')} of {documents}")
            rows = list(_distinct(await runner.make("questions", Questions, items, keys), output))
            with index.open("rb") as file:
                os.fsync(file.fileno())
            index.replace(output.folder / "corpus.sqlite")
        except (OSError, sqlite3.Error) as error:
            raise StorageError(f"cannot write the corpus in {output.folder}: {error}") from error
        finally:
            index.unlink(missing_ok=True)

        output.kept = len(rows)
        path = output.write_rows("tasks.jsonl", rows)
        if rows:
            output.details["mean_gap"] = fmean(row["gap"] for row in rows)
            output.add_taskset({"id": "corpus", "path": path, "corpus": output.folder / "corpus.sqlite"})
        elif not runner.stopped:
            raise RunError(f"no question was kept ({describe_drops(output.dropped)}); dropped.jsonl has each one")

    def _passages(self, output: StepOutput) -> Iterator[Passage]:
        counts, seen = output.details, dict[bytes, str]()
        counts.update(documents=0, passages=0)
        for file in files_in(self.path, but=output.folder.resolve()):
            name = os.fsencode(file.relative_to(self.path)).decode(errors="backslashreplace")
            if not any(fnmatchcase(name, pattern) for pattern in self.include):
                continue
            try:
                text = read_document(file, self.encoding)
                if (first := seen.setdefault(xxhash.xxh3_128_digest(text.encode()), name)) != name:
                    raise Dropped("duplicate_document", f"it has the text of {first}")
            except Dropped as drop:
                output.drop(name, drop.reason, drop.detail)
                continue
            counts["documents"] += 1
            for number, passage in enumerate(passages(text, self.passage_characters), 1):
                counts["passages"] += 1
                yield Passage(name, number, passage)


def _sample(index: Path, count: int, seed: int) -> list[dict[str, Any]]:
    """Every document gives one passage before any gives two. A larger `count` adds to the same sample."""

    def places(document: str, total: int) -> Iterator[tuple[int, int, str, int]]:
        draws = ((xxhash.xxh3_64_intdigest(f"{document}#{n}".encode(), seed), n) for n in range(1, total + 1))
        return ((turn, draw, document, n) for turn, (draw, n) in enumerate(sorted(draws)))

    with reading(index) as database:
        documents = database.execute("select document, count(*), min(rowid) from passages group by document").fetchall()
        starts = {document: start for document, _, start in documents}
        chosen = heapq.nsmallest(count, (place for name, total, _ in documents for place in places(name, total)))
        query = "select * from passages where rowid = ?"
        found = [Passage(*database.execute(query, (starts[name] + n - 1,)).fetchone()) for *_, name, n in chosen]
    return [{"id": each.id, "document": each.document, "text": each.text} for each in found]


def _distinct(made: list[ItemResult], output: StepOutput) -> Iterator[dict[str, Any]]:
    """A question that two passages answer in two ways has no right answer."""
    askers: dict[tuple[str, ...], list[ItemResult]] = {}
    for each in made:
        askers.setdefault(words(each.product["prompt"]), []).append(each)
    for same in askers.values():
        ambiguous = len({words(each.product["answer"]) for each in same}) > 1
        for each in same if ambiguous else same[1:]:
            output.drop(each.item["id"], "ambiguous" if ambiguous else "duplicate", each.product["prompt"])
        if not ambiguous:
            item = same[0].item
            source = {"document": item["document"], "passage": item["text"]}
            yield {"id": item["id"], **same[0].product, **source, **same[0].metrics}
