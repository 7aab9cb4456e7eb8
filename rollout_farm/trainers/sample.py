"""One row of a shard, whose per-token columns are read as numpy arrays."""

from dataclasses import dataclass
from importlib import import_module
from io import BytesIO
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollout_farm.errors import ConfigError
from rollout_farm.store.sample_experts import experts_of


@dataclass(frozen=True, slots=True)
class Sample:
    batch: pa.RecordBatch
    row: int

    @classmethod
    def all_of(cls, table: pa.Table) -> list["Sample"]:
        return [cls(batch, row) for batch in table.to_batches() for row in range(batch.num_rows)]

    def __getitem__(self, column: str) -> Any:
        if column == "routed_experts" and self.has(column):
            return self.experts().tobytes()
        return self.batch[column][self.row].as_py()

    def has(self, column: str) -> bool:
        may_be_packed = column == "routed_experts" and "packed_experts" in self.batch.schema.names
        return bool(self.batch[column][self.row].is_valid) or (may_be_packed and self.has("packed_experts"))

    def array(self, column: str) -> NDArray[Any]:
        """A view of the shard, except for masks, which Arrow keeps as bits."""
        return np.asarray(self.batch[column][self.row].values.to_numpy(zero_copy_only=False))

    def advantages(self) -> NDArray[np.float32]:
        """For each token, and 0 outside `loss_mask`."""
        if self.has("advantages"):
            return self.array("advantages")
        return np.where(self.array("loss_mask"), self["advantage"], 0).astype(np.float32)

    def rl_weights(self) -> NDArray[np.float32]:
        """For each token, and 0 outside `loss_mask`."""
        return self.array("rl_weights") if self.has("rl_weights") else self.array("loss_mask").astype(np.float32)

    def weighted_advantages(self) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        """For trainers that take no weights: the tokens that have some, and each advantage times its weight."""
        return (weights := self.rl_weights()) != 0, self.advantages() * weights

    def is_uniform(self) -> bool:
        """Whether every token that takes loss has the sample's `advantage`, and the weight 1."""
        mask = self.array("loss_mask")
        same = (self.advantages()[mask] == np.float32(self["advantage"])).all()
        return bool(same and (self.rl_weights()[mask] == 1).all())

    def policy_versions(self) -> NDArray[np.int64]:
        """For each token the weights that sampled it, or -1."""
        spans = self["spans"]
        versions = [-1 if span["policy_version"] is None else span["policy_version"] for span in spans]
        return np.array(versions, np.int64).repeat([span["end"] - span["start"] for span in spans])

    def temperatures(self) -> NDArray[np.float32]:
        """For each token what to divide its logits by, which is 1 if it was not sampled, or was greedy."""
        spans = self["spans"]
        temperatures = np.array([span["temperature"] or 1 for span in spans], np.float32)
        return temperatures.repeat([span["end"] - span["start"] for span in spans])

    def kept(self, length: int | None = None) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The `kept_ids` and `kept_counts` of the first `length` tokens. A count of 0 stands for every id."""
        if not self.has("kept_ids"):
            return np.zeros(0, np.int32), np.zeros(len(self.array("token_ids")[:length]), np.int32)
        counts = self.array("kept_counts")[:length]
        return self.array("kept_ids")[: counts.sum()], counts

    def experts(self) -> NDArray[Any]:
        return experts_of(self.batch, self.row)

    def image_files(self) -> list[bytes]:
        """In their order of appearance."""
        files = self["images"]
        return [files[at] for at in self["image_order"] or ()]

    def open_images(self) -> list[Any]:
        """Likewise, as PIL images."""
        return [import_module("PIL.Image").open(BytesIO(file)).convert("RGB") for file in self.image_files()]

    def refuse_images(self, trainer: str) -> None:
        if self.has("image_order"):
            raise ConfigError(f"sample {self['sample_id']} has images, which {trainer} cannot take")
