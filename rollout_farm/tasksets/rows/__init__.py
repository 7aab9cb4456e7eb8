"""The one reader of task rows: JSONL, JSON, CSV, TSV, Parquet, xlsx and Hugging Face datasets, as people save them."""

from rollout_farm.tasksets.rows.row import Row
from rollout_farm.tasksets.rows.taskset import RowTaskset

__all__ = ["Row", "RowTaskset"]
