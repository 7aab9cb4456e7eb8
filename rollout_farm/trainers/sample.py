"""One row of a shard, whose per-token columns are read as numpy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollout_farm.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Sample:
    batch: pa.RecordBatch
    row: int

    @classmethod
    def all_of(cls, table: pa.Table) -> list["Sample"]:
        return [cls(batch, row) for batch in table.to_batches() for row in range(batch.num_rows)]

    def __getitem__(self, column: str) -> Any:
        return self.batch[column][self.row].as_py()

    def has(self, column: str) -> bool:
        return bool(self.batch[column][self.row].is_valid)

    def array(self, column: str) -> NDArray[Any]:
        """A view of the shard, except for masks, which Arrow keeps as bits."""
        return np.asarray(self.batch[column][self.row].values.to_numpy(zero_copy_only=False))

    def experts(self) -> NDArray[Any]:
        data = self.batch["routed_experts"][self.row].as_buffer()
        return np.frombuffer(data, self["routed_experts_dtype"]).reshape(self["routed_experts_shape"])

    def refuse_images(self, trainer: str) -> None:
        if self.has("image_order"):
            raise ConfigError(f"sample {self['sample_id']} has images, which the {trainer} adapter does not pass on")


def final_branch(rollout: Sequence[Sample]) -> tuple[Sample, NDArray[np.bool_], int]:
    """For trainers that take one sequence a rollout: its last sample, a loss mask, and the loss tokens left out.

    A turn that it shares with an earlier branch has its loss there, so the mask takes that back.
    """
    trained: set[int] = set()
    for sample in rollout:
        mask = sample.array("loss_mask")
        trained.update(span["node"] for span in sample["spans"] if mask[span["start"]])
    final = rollout[-1]
    mask = final.array("sampled_mask").copy()
    for span in final["spans"]:
        mask[span["start"] : span["end"]] &= span["node"] in trained
    return final, mask, final["rollout_loss_tokens"] - int(mask.sum())
