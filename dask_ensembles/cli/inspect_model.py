"""The commands that read a saved model: `describe`, `report`, `export` and `convert`."""

import json
from contextlib import nullcontext
from typing import Any

import click

from dask_ensembles.cli import options
from dask_ensembles.cli.cluster_setup import connect_to_cluster
from dask_ensembles.errors import InputError
from dask_ensembles.model.export import FORMATS

# The parameter names are those of the estimators' `evaluate` and `report`.
evaluation_options = options.combine_options(
    click.option("--target", "y", metavar="COLUMN", help="The target column. By default, the one used in training."),
    options.weight_option,
    click.option("--threshold", type=float, help="The minimum probability for predicting the positive class."),
    click.option("--group", metavar="COLUMN", help="The query id column, for NDCG."),
    options.offset_options,
)
EVALUATION_ARGUMENTS = (
    "y", "sample_weight", "threshold", "group", "exposure", "base_margin", "filters", "storage_options",
)  # fmt: skip


@click.command(cls=options.StrictCommand)
@options.add_model_argument
@options.storage_option
@options.json_option
def describe(model: options.SavedModel, storage_options: dict[str, object], as_json: bool) -> None:
    """Print MODEL's columns, parameters, sizes, learning curve and timings."""
    description = model.load_estimator(storage_options)[0].describe()
    click.echo(json.dumps(description.to_dict()) if as_json else description)


@click.command(cls=options.StrictCommand)
@options.add_model_argument
@click.argument("data", nargs=-1)
@click.option("--out", required=True, metavar="FILE.html", help="The output path or URL.")
@options.filter_option
@options.storage_option
@evaluation_options
@options.overwrite_option
@options.cluster_options
def report(
    model: options.SavedModel, data: tuple[str, ...], out: str, overwrite: bool, quiet: bool, **kwargs: Any
) -> None:
    """Write an HTML report on MODEL. With DATA, it includes metrics and explanations."""
    from dask_ensembles.io.output_files import check_output_path

    arguments = {name: kwargs.pop(name) for name in EVALUATION_ARGUMENTS}
    if not data and (unused := options.list_provided_options(kwargs)):
        raise click.UsageError(f"{unused[0]} requires DATA; a report without data uses no cluster")
    fitted, resolver = model.load_estimator(arguments["storage_options"])
    check_output_path(location := resolver.resolve_location(out), overwrite=overwrite)
    with connect_to_cluster(list(map(resolver.resolve_location, data)), **kwargs) if data else nullcontext():
        fitted.set_params(verbose=False if quiet else "auto").report(out, list(data) or None, **arguments)
    if not quiet:
        click.echo(f"Wrote {location}.", err=True)


@click.command(cls=options.StrictCommand)
@options.add_model_argument
@click.option("--format", required=True, type=click.Choice(FORMATS), help="The output format.")
@click.option("--out", required=True, metavar="FILE", help="The output path or URL. Also writes FILE.schema.json.")
@options.storage_option
@options.overwrite_option
def export(
    model: options.SavedModel, format: str, out: str, storage_options: dict[str, object], overwrite: bool
) -> None:
    """Write MODEL in another library's format."""
    from dask_ensembles.io.output_files import check_output_path
    from dask_ensembles.model.export.exporter import get_schema_location

    fitted, resolver = model.load_estimator(storage_options)
    outputs = resolver.resolve_location(out), get_schema_location(resolver.resolve_location(out))
    for location in outputs:
        check_output_path(location, overwrite=overwrite)
    fitted.export(out, format, storage_options=resolver.get_storage_options(out))
    click.echo(f"Wrote {outputs[0]} and {outputs[1]}.", err=True)


@click.command(cls=options.StrictCommand)
@click.argument("source", metavar="OLD.pkl")
@click.option("--out", required=True, metavar="MODEL", help="The output path or URL.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["model", "pickle"]),
    default="model",
    show_default=True,
    help="Use pickle for anything other than one fitted estimator, such as a Pipeline that contains one.",
)
@options.storage_option
@options.overwrite_option
def convert(source: str, out: str, output_format: str, storage_options: dict[str, object], overwrite: bool) -> None:
    """Convert a pickle or joblib file from release 0.1.0 to a model file.

    Reading a pickle runs any code that it contains. Convert only files that you trust.
    """
    import cloudpickle

    from dask_ensembles.dataset.dataset import DataInput
    from dask_ensembles.estimators.base import BaseEnsemble
    from dask_ensembles.estimators.legacy_pickles import load_legacy_pickle
    from dask_ensembles.io.output_files import FileType, check_output_path, open_atomic

    resolver = DataInput([source], storage_options=storage_options)
    source_location, output_location = resolver.resolve_location(source), resolver.resolve_location(out)
    file_type = FileType.MODEL if output_format == "model" else FileType.OTHER
    check_output_path(output_location, file_type, overwrite=overwrite)
    with source_location.filesystem.open(source_location.path, "rb") as stream:
        content = load_legacy_pickle(stream, str(source_location))
    if output_format == "pickle":
        with open_atomic(output_location) as stream:
            cloudpickle.dump(content, stream)
    elif isinstance(content, BaseEnsemble) and hasattr(content, "ensemble_"):
        content.save(out, storage_options=resolver.get_storage_options(out))
    else:
        raise InputError(
            f"{source_location} contains a {type(content).__name__}, which is not a fitted dask-ensembles estimator. "
            "Pass --format pickle to convert it to a new pickle."
        )
    click.echo(f"Wrote {output_location}.", err=True)
