"""The `predict` and `evaluate` commands."""

import json
from typing import Any, Unpack

import click

from dask_ensembles.cli import options
from dask_ensembles.cli.cluster_setup import ClusterOptions, connect_to_cluster
from dask_ensembles.cli.inspect_model import EVALUATION_ARGUMENTS, evaluation_options


@click.command(cls=options.StrictCommand)
@options.add_model_argument
@options.data_options
@click.option("--out", required=True, metavar="DIRECTORY", help="The path or URL that the workers write Parquet to.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column to the output. May be repeated.")
@options.offset_options
@options.overwrite_option
@options.cluster_options
def predict(
    model: options.SavedModel,
    data: tuple[str, ...],
    filters: list[options.FilterCondition] | None,
    storage_options: dict[str, object],
    out: str,
    keep: tuple[str, ...],
    exposure: str | float | None,
    base_margin: str | float | None,
    overwrite: bool,
    quiet: bool,
    **cluster: Unpack[ClusterOptions],
) -> None:
    """Write MODEL's predictions for DATA, in the order of its rows."""
    from dask_ensembles.cli.prediction_files import list_existing_predictions, write_predictions
    from dask_ensembles.progress import Progress

    (fitted, resolver), progress = model.load_estimator(storage_options), Progress(not quiet)
    fitted.set_params(verbose=not quiet)
    directory, roots = resolver.resolve_location(out), list(map(resolver.resolve_location, data))
    list_existing_predictions(directory, roots, overwrite)  # validates --out before the cluster starts
    with connect_to_cluster(roots, **cluster):
        offsets = {"exposure": exposure, "base_margin": base_margin}
        frame = fitted.predict_frame(list(data), keep=keep, filters=filters, storage_options=storage_options, **offsets)
        write_predictions(frame, directory, roots, overwrite, progress)
    progress.log_message(f"Wrote {directory}.")


@click.command(cls=options.StrictCommand)
@options.add_model_argument
@options.data_options
@evaluation_options
@options.json_option
@options.cluster_options
def evaluate(model: options.SavedModel, data: tuple[str, ...], as_json: bool, quiet: bool, **kwargs: Any) -> None:
    """Print MODEL's metrics on DATA."""
    arguments = {name: kwargs.pop(name) for name in EVALUATION_ARGUMENTS}
    fitted, resolver = model.load_estimator(arguments["storage_options"])
    with connect_to_cluster(list(map(resolver.resolve_location, data)), **kwargs):
        result = fitted.set_params(verbose=False if quiet else "auto").evaluate(list(data), **arguments)
    click.echo(json.dumps(result.to_dict()) if as_json else result)
