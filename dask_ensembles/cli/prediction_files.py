"""The output directory of the `predict` command."""

import re
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from dask_ensembles.errors import InputError
from dask_ensembles.io.location import Location
from dask_ensembles.io.output_files import (
    INCOMPLETE_MARKER,
    check_writable,
    commit_files,
    is_hidden,
    list_names,
    open_durable,
    stage_files,
)
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.base import Job, TaskContext
from dask_ensembles.runtime.selection import open_runtime

if TYPE_CHECKING:
    import dask.dataframe as dd

_FILE_NAME = re.compile(r"prediction\.\d+\.parquet")


def list_existing_predictions(directory: Location, inputs: list[Location], overwrite: bool) -> list[str]:
    """Return the names of the files to replace. Raise if `directory` has other files, which may be user data."""
    if directory.filesystem.isfile(directory.path):
        raise InputError(f"{directory} is a file; --out must be a directory")
    names = [name for name in list_names(directory) if not is_hidden(name)]
    if unrelated := [name for name in names if not _FILE_NAME.fullmatch(name) and name != INCOMPLETE_MARKER]:
        raise InputError(f"{directory} contains {unrelated[0]!r}, which is not a prediction file; change --out")
    if names and not overwrite:
        raise InputError(f"{directory} already contains predictions; pass --overwrite to replace them")
    if parents := [root for root in inputs if f"{directory.path}/".startswith(f"{root.path.rstrip('/*')}/")]:
        raise InputError(f"{directory} is inside {parents[0]}, so it would be read as input data; change --out")
    check_writable(Location(directory.filesystem, f"{directory.path}/prediction.0.parquet"))
    return names


def _write_partition(with_index: bool, location: Location, context: TaskContext, partition: pd.DataFrame) -> None:
    with open_durable(location) as stream:
        partition.to_parquet(stream, index=with_index)


def write_predictions(
    frame: dd.DataFrame, directory: Location, inputs: list[Location], overwrite: bool, progress: Progress
) -> None:
    """Have the workers write `frame` to a staging area, whose files then replace the predictions in `directory`."""
    n_digits = len(str(frame.npartitions - 1))
    names = [f"prediction.{i:0{n_digits}}.parquet" for i in range(frame.npartitions)]
    with stage_files(directory) as staging:
        # Known divisions are row indices. Any other index was stored with the data.
        write = partial(_write_partition, not frame.known_divisions)
        jobs = [
            Job(partial(write, staging.locate_file(name)), f"writing {name}", source=partition)
            for partition, name in zip(frame.to_delayed(optimize_graph=False), names, strict=True)
        ]
        with open_runtime(progress) as runtime, progress.track_phase("Predicting", len(jobs), "partitions") as phase:
            for _ in runtime.run_jobs(jobs):
                phase.advance_steps()
        if len(list_names(staging.directory)) < len(names):
            raise InputError(f"the workers do not share {directory} with this machine; write to shared storage")
        # Listed again, because another process may have written to the directory during the prediction.
        commit_files(directory, staging, list_existing_predictions(directory, inputs, overwrite), names)
