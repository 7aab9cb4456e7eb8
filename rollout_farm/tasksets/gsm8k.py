"""GSM8K: grade-school word problems, each with one number for an answer."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from rollout_farm.errors import ConfigError, describe
from rollout_farm.tasksets.cells import number_of
from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.rows.taskset import read_rows
from rollout_farm.tasksets.table import Table


class Gsm8k(Table):
    """From the Hugging Face hub, or from `path`: rows of `question` and `answer`, which ends in "#### N"."""

    split: Literal["train", "test"] = "train"
    reward: str = "number"
    system_prompt: str | None = "Solve the problem step by step, and end your reply with the final number."

    needs_source: ClassVar[bool] = False

    def rows(self, wanted: Sequence[str]) -> Iterator[Row]:
        if self.path or self.dataset:
            return super().rows(wanted)
        from huggingface_hub import hf_hub_download

        name = f"{self.subset or 'main'}/{self.split}-00000-of-00001.parquet"
        try:
            file = hf_hub_download("openai/gsm8k", name, repo_type="dataset", revision=self.revision)
        except Exception as error:
            reason = describe(error).splitlines()[0]
            raise ConfigError(f"openai/gsm8k could not be downloaded ({reason}); set `path` to a copy") from error
        return read_rows(Path(file), wanted)

    def answer_of(self, row: Row) -> str:
        value = row.require(self.answer_column)
        if isinstance(value, str) and "####" in value:
            return number_of(row, value.rpartition("####")[2], self.decimal or ".")
        return number_of(row, value, self.decimal)
