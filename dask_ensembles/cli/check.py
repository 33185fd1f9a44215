"""The `check` command."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Unpack

import click

from dask_ensembles.cli import options
from dask_ensembles.cli.cluster_setup import ClusterConnection, ClusterOptions, connect_to_cluster
from dask_ensembles.cli.train import build_estimator, check_task, model_type_option, task_option
from dask_ensembles.errors import ClusterError
from dask_ensembles.model_types import MODEL_TYPES

if TYPE_CHECKING:
    from dask_ensembles.cli.diagnostics.worker_info import CheckResult
    from dask_ensembles.dataset.dataset import DataInput
    from dask_ensembles.progress import Progress


@click.command(cls=options.StrictCommand)
@options.data_options
@click.option("--target", metavar="COLUMN", help="The column to predict. The memory estimate depends on its classes.")
@model_type_option
@task_option
@options.column_options
@options.cluster_options
def check(
    data: tuple[str, ...],
    filters: list[options.FilterCondition] | None,
    storage_options: dict[str, object],
    target: str | None,
    model_type: str,
    task: str | None,
    features: tuple[str, ...],
    drop: tuple[str, ...],
    quiet: bool,
    **cluster: Unpack[ClusterOptions],
) -> None:
    """Report whether the cluster has the software, access, memory and scratch space to train on DATA."""
    from dask_ensembles.cli.diagnostics.checks import run_preflight_checks
    from dask_ensembles.cli.diagnostics.worker_info import PROBLEM, format_count
    from dask_ensembles.dataset.dataset import DataInput
    from dask_ensembles.progress import Progress

    if task and not target:
        raise click.UsageError("--task needs --target")
    if target and model_type == "isolation-forest":
        raise click.UsageError("an isolation forest has no --target")
    check_task(model_type, task)
    data_input, progress = DataInput(list(data), target, None, filters, storage_options), Progress(not quiet)

    def print_results(results: Iterable[CheckResult]) -> None:
        n_problems = 0
        for result in results:
            click.echo(f"{result.status:8} {result.text}")
            n_problems += result.status == PROBLEM
        if n_problems:
            raise ClusterError(f"the check found {format_count(n_problems, 'problem')}")

    roots = list(map(data_input.resolve_location, data))
    with connect_to_cluster(roots, **cluster) as connection:
        _wait_for_jobs(connection, progress)
        print_results(run_preflight_checks(connection.client, roots, progress))
        print_results(_check_resources(data_input, model_type, task, features, drop, connection, progress))


def _wait_for_jobs(connection: ClusterConnection, progress: Progress) -> None:
    from dask_ensembles.settings import get_setting

    if connection.client is not None and connection.workers_submitted:
        progress.log_message("Waiting for the workers' jobs to start.")
        timeout = get_setting("wait-for-workers")
        try:
            connection.client.wait_for_workers(connection.workers_submitted, timeout)
        except TimeoutError:
            raise ClusterError(f"not all jobs had started after {timeout} (ensembles.wait-for-workers)") from None


def _check_resources(
    data_input: DataInput,
    model_type: str,
    task: str | None,
    features: Sequence[str],
    drop: Sequence[str],
    connection: ClusterConnection,
    progress: Progress,
) -> list[CheckResult]:
    """Estimate the size of the binned data, and compare it with the workers' memory and scratch space."""
    from dask_ensembles.cli.diagnostics.capacity import check_workers, estimate_memory
    from dask_ensembles.cli.task_inference import REGRESSION, infer_task
    from dask_ensembles.dataset.dataset import open_dataset
    from dask_ensembles.features.schema import select_feature_columns
    from dask_ensembles.runtime.selection import open_runtime

    with open_runtime(progress) as runtime:
        if not task and data_input.y and model_type in MODEL_TYPES:
            task, _ = infer_task(data_input, progress)
        estimator = build_estimator(model_type, task or REGRESSION, {})
        select_columns = partial(select_feature_columns, features=features or None, drop=drop)
        data = open_dataset(runtime, data_input, select_columns, progress)
        data.require_rows()
        estimate = estimate_memory(runtime, data, estimator._get_data_requirements())
        return list(check_workers(connection.client, estimate))
