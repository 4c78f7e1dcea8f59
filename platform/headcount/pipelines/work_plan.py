"""The pending images of an incremental run, for counting and preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from headcount.schemas.summary import RowStatus, RunSummary

_MIN_CHUNK_SIZE = 32  # A task's first read and its commit do not overlap other work.


@dataclass
class WorkPlan[Item]:
    """Collects the items that need work, and records the numbers of pending and unchanged items in `summary`."""

    summary: RunSummary
    new_items: list[Item] = field(default_factory=list)
    retry_items: list[Item] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.new_items) + len(self.retry_items)

    def add_items(self, items: Sequence[Item], statuses: NDArray[np.uint8]) -> None:
        self.new_items += compress(items, (statuses == RowStatus.NEW).tolist())
        self.retry_items += compress(items, (statuses == RowStatus.RETRYABLE_ERROR).tolist())
        self.summary.new_images = len(self)
        self.add_unchanged(statuses)

    def add_unchanged(self, statuses: NDArray[np.uint8]) -> None:
        self.summary.unchanged += int((statuses >= RowStatus.PERMANENT_ERROR).sum())
        self.summary.unchanged_errors += int((statuses == RowStatus.PERMANENT_ERROR).sum())

    def split_into_chunks(self, worker_count: int, max_chunk_size: int) -> list[Sequence[Item]]:
        """Return one chunk for each task. Retries come last, so that repeated timeouts do not delay new items.

        Chunks decrease in size, so that the last tasks are short and the workers finish together.
        """
        chunks: list[Sequence[Item]] = []
        for items in (self.new_items, self.retry_items):
            start, min_size = 0, min(_MIN_CHUNK_SIZE, 1 + len(items) // (4 * worker_count))
            while start < len(items):
                share = len(items) if worker_count == 1 else (len(items) - start) // (2 * worker_count)
                chunks.append(items[start : start + min(max_chunk_size, max(min_size, share))])
                start += len(chunks[-1])
        return chunks
