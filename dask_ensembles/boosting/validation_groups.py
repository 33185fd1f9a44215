"""Select the groups of an internal validation split when there are too few to draw each independently."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dask_ensembles.boosting.history import CannotValidateError
from dask_ensembles.boosting.row_state import RowWeighting
from dask_ensembles.dataset.targets import GROUPS
from dask_ensembles.numerics.keyed_random import draw_fractions
from dask_ensembles.runtime.base import ReduceBlocks
from dask_ensembles.runtime.spill import SpillAllocator
from dask_ensembles.training_data.blocks import Block, get_class_codes
from dask_ensembles.training_data.training_set import TrainingSet

MAX_LISTED_GROUPS = 4_096


type GroupTable = tuple[np.ndarray, np.ndarray]  # group hashes, and the stratum of each


def select_validation_groups(reduce_blocks: ReduceBlocks, data: TrainingSet, weighting: RowWeighting) -> RowWeighting:
    """Hold out `validation_fraction` of the groups in each stratum: at least one group, and never all of them.

    A group's stratum is its rarest class. Groups whose rows all have zero weight are not counted.
    """
    if not weighting.validation_fraction or GROUPS not in data.datasets[0].auxiliary_columns:
        return weighting
    class_ranks = np.argsort(np.argsort(data.class_weight_totals, kind="stable"))
    task = _ListGroupsTask(replace(weighting, validation_fraction=0.0), class_ranks)
    groups, strata = _merge_tables(reduce_blocks(task))
    if len(groups) > MAX_LISTED_GROUPS:
        return weighting
    group_counts = np.bincount(strata, minlength=1)
    if group_counts.max() < 2:
        raise CannotValidateError(
            f"groups has {len(groups)} distinct value(s) with non-zero weight, too few for a validation split that "
            "leaves every class in the training rows. Pass an eval_set, or set early_stopping=False"
        )
    quotas = np.minimum(np.floor(weighting.validation_fraction * group_counts + 0.5), group_counts - 1).clip(0)
    if not quotas.any():
        quotas[group_counts.argmax()] = 1
    order = np.lexsort((draw_fractions(weighting.validation_key, groups.astype(np.int64)), strata))
    ranks = np.arange(len(groups)) - np.repeat(np.cumsum(group_counts) - group_counts, group_counts)
    return replace(weighting, held_out_groups=groups[order[ranks < np.repeat(quotas, group_counts)]])


@dataclass(frozen=True)
class _ListGroupsTask:
    """A task that lists the groups with non-zero weight, and stops after MAX_LISTED_GROUPS."""

    weighting: RowWeighting
    class_ranks: np.ndarray  # 0 for the rarest class

    def prefetch_arrays(self, block: Block) -> None:
        block.targets.prefetch_arrays()

    def __call__(self, blocks: Iterable[Block], allocator: SpillAllocator) -> list[GroupTable]:
        table = np.empty(0, np.uint64), np.empty(0, np.int64)
        for block in blocks:
            if block.dataset == 0 and len(table[0]) <= MAX_LISTED_GROUPS:
                rows = self.weighting.compute_training_weights(block) > 0
                strata = self.class_ranks[get_class_codes(block.targets.load_array()[rows])]
                table = _merge_tables([table, (block.auxiliary_columns[GROUPS].load_array()[rows], strata)])
        return [table]


def _merge_tables(tables: Iterable[GroupTable]) -> GroupTable:
    """Return the distinct groups with their minimum stratum, truncated to MAX_LISTED_GROUPS + 1."""
    groups, strata = map(np.concatenate, zip(*tables, strict=True))
    order = np.argsort(strata, kind="stable")
    distinct, first_indices = np.unique(groups[order], return_index=True)
    return distinct[: MAX_LISTED_GROUPS + 1], strata[order[first_indices[: MAX_LISTED_GROUPS + 1]]]
