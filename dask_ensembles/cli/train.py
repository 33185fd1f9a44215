"""The `train` command, and the construction of an estimator from --model, --task and --set."""

import inspect
import itertools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import click

import dask_ensembles
from dask_ensembles.cli import options
from dask_ensembles.cli.cluster_setup import connect_to_cluster
from dask_ensembles.errors import InputError, format_suggestion
from dask_ensembles.model.export import FORMATS
from dask_ensembles.model_types import MODEL_TYPES

if TYPE_CHECKING:
    from dask_ensembles.estimators.base import BaseEnsemble


SINGLE_TASK_MODELS = {"ranker": "GradientBoostingRanker", "isolation-forest": "IsolationForest"}
TASKS = {"classification": "Classifier", "regression": "Regressor"}
model_type_option = click.option(
    "--model",
    "model_type",
    type=click.Choice([*MODEL_TYPES, *SINGLE_TASK_MODELS]),
    default="boosting",
    show_default=True,
    help="The model type.",
)
task_option = click.option("--task", type=click.Choice(list(TASKS)), help="By default, inferred from the target.")
_FIT_ARGUMENTS = "eval_set", "validation_filter", "exposure", "base_margin", "group", "groups"  # model-specific


def build_estimator(model_type: str, task: str | None, parameters: dict[str, object]) -> BaseEnsemble:
    """Return the unfitted estimator that --model, --task and --set specify."""
    return set_parameters(get_estimator_class(model_type, task)(), parameters)


def get_estimator_class(model_type: str, task: str | None) -> type[BaseEnsemble]:
    name = SINGLE_TASK_MODELS.get(model_type) or MODEL_TYPES[model_type] + TASKS[str(task)]
    estimator_class: type[BaseEnsemble] = getattr(dask_ensembles, name)
    return estimator_class


def identify_model(model: BaseEnsemble) -> tuple[str, str | None]:
    """Return the values of --model and --task that select the class of `model`."""
    choices = [*itertools.product(MODEL_TYPES, TASKS), *itertools.product(SINGLE_TASK_MODELS, [None])]
    return next(choice for choice in choices if isinstance(model, get_estimator_class(*choice)))


def check_task(model_type: str, task: str | None) -> None:
    """Raise a usage error if --task is set for a model type that has only one task."""
    if model_type in SINGLE_TASK_MODELS and task:
        raise click.UsageError(f"--model {model_type} has no --task")


def set_parameters(model: BaseEnsemble, parameters: dict[str, object]) -> BaseEnsemble:
    """Apply and validate the values of --set."""
    from dask_ensembles.estimators.parameter_validation import check_parameters

    for name in sorted(parameters, key=lambda name: (name != "estimators", name.count("__"))):
        prefix = name.partition("__")[0]
        if name not in (known := model.get_params()) and not isinstance(known.get(prefix), str):
            raise InputError(f"{type(model).__name__} has no parameter {name!r}; {format_suggestion(name, known)}")
        try:
            model.set_params(**{name: parameters[name]})
        except (ValueError, AttributeError) as error:
            raise InputError(f"cannot set {name}: {error}") from None
    check_parameters(model)
    return model


def build_candidate_estimators(
    model_type: str,
    task: str | None,
    parameters: dict[str, object],
    fit_arguments: Collection[str],
    saved_model: BaseEnsemble | None = None,
) -> dict[str | None, BaseEnsemble]:
    """Return an estimator for each task that accepts `parameters` and `fit_arguments`, or raise if none does.

    This validates the options before any batch job is queued. With `saved_model`, that is the only candidate.
    """
    check_task(model_type, task)
    models, errors = {}, []
    for candidate in [task] if task or model_type in SINGLE_TASK_MODELS else TASKS:
        try:
            model = set_parameters(saved_model or get_estimator_class(model_type, candidate)(), parameters)
            if unknown := set(fit_arguments).difference(inspect.signature(model.fit).parameters):
                raise InputError(f"{type(model).__name__} takes no --{min(unknown).replace('_', '-')}")
            model._check_parameter_combination(dict.fromkeys(fit_arguments))
            models[candidate] = model
        except InputError as error:
            errors.append(error)
    if not models:
        raise errors[0]
    return models


@click.command(cls=options.StrictCommand)
@options.data_options
@click.option("--target", metavar="COLUMN", help="The column to predict. An isolation forest has none.")
@click.option("--out", required=True, metavar="MODEL", help="The path or URL of the model file to write.")
@model_type_option
@task_option
@options.make_key_value_option(
    "--set", "parameters", help="A parameter of the model, such as max_depth=8. May be repeated."
)
@options.column_options
@options.weight_option
@options.offset_options
@click.option("--group", metavar="COLUMN", help="For a ranker: the query id. A query's rows must be consecutive.")
@click.option(
    "--groups",
    metavar="COLUMN",
    help="For boosting, voting and stacking: rows with equal values are held out together.",
)
@click.option("--eval-set", multiple=True, metavar="DATA", help="Validation data, for early stopping.")
@options.make_filter_option("--validation-filter", help="Hold out the matching rows for validation.")
@click.option("--checkpoint", metavar="PATH", help="Save progress here, and resume from it when run again.")
@click.option("--export", type=click.Choice(FORMATS), help="Restrict the model to what this format supports.")
@options.trust_option
@options.overwrite_option
@options.cluster_options
def train(
    data: tuple[str, ...],
    filters: list[options.FilterCondition] | None,
    storage_options: dict[str, object],
    target: str | None,
    out: str,
    model_type: str,
    task: str | None,
    parameters: dict[str, object],
    features: tuple[str, ...],
    drop: tuple[str, ...],
    sample_weight: str | None,
    checkpoint: str | None,
    export: str | None,
    trust: tuple[str, ...],
    overwrite: bool,
    quiet: bool,
    **kwargs: Any,
) -> None:
    """Fit a model on DATA: Parquet files, directories or globs."""
    from dask_ensembles.cli.task_inference import infer_task
    from dask_ensembles.dataset.dataset import DataInput
    from dask_ensembles.dataset.targets import OFFSETS
    from dask_ensembles.estimators.inspection_mixin import get_exportable_parameters
    from dask_ensembles.io.output_files import FileType, check_output_path
    from dask_ensembles.model.serialization.checkpoints import defer_checkpoint_removal
    from dask_ensembles.progress import Progress

    option_values: dict[str, str | bool] = {"checkpoint": checkpoint} if checkpoint is not None else {}
    option_values |= {"verbose": False} if quiet else {}
    for name in option_values.keys() & parameters.keys():
        raise click.UsageError(f"--set {name} conflicts with {'--quiet' if name == 'verbose' else f'--{name}'}")
    parameters = {"verbose": True, **option_values, **parameters}
    if trust and not parameters.get("warm_start"):
        raise click.UsageError("--trust requires --set warm_start=True; otherwise train loads no model")
    arguments = {name: value for name in _FIT_ARGUMENTS if (value := kwargs.pop(name)) not in (None, ())}
    arguments |= {"eval_set": list(arguments["eval_set"])} if "eval_set" in arguments else {}
    data_input, progress = DataInput(list(data), target, sample_weight, filters, storage_options), Progress(not quiet)
    location, saved_model = data_input.resolve_location(out), None
    if parameters.get("warm_start") and location.filesystem.exists(location.path):
        check_output_path(location, FileType.MODEL, overwrite=overwrite)
        saved_model, _ = options.SavedModel(out, trust).load_estimator(data_input.get_storage_options(out) or {})
        model_type, task = _match_saved_model(saved_model, model_type, task, parameters)
    if (target is None) != (model_type == "isolation-forest"):
        raise click.UsageError("an isolation forest has no --target" if target else "Missing option '--target'.")
    models = build_candidate_estimators(model_type, task, parameters, arguments, saved_model)
    if parameters.get("warm_start") and saved_model is None:
        progress.emit_warning(f"warm_start=True, but {location} does not exist; training a new model.")
    for model in models.values() if export else ():
        required = get_exportable_parameters(model, str(export), arguments.keys() & OFFSETS)
        if conflicts := [name for name, value in required.items() if parameters.get(name, value) != value]:
            raise click.UsageError(f"--export {export} needs {conflicts[0]}={required[conflicts[0]]}")
        if saved_model is not None and saved_model.ensemble_.aggregator.schema.target_encodings:
            raise click.UsageError(f"--export {export} cannot express the target statistics of {location}")
        model.set_params(**required)
    check_output_path(location, FileType.MODEL, overwrite=overwrite)
    if parameters.get("checkpoint") and data_input.resolve_location(str(parameters["checkpoint"])) == location:
        raise click.UsageError("the checkpoint and the model need different paths")
    roots = list(map(data_input.resolve_location, data))
    validation_roots = list(map(data_input.resolve_location, arguments.get("eval_set", ())))
    with connect_to_cluster(roots + validation_roots, **kwargs) as connection, defer_checkpoint_removal():
        if connection.is_remote:
            from dask_ensembles.cli.diagnostics.checks import require_ready

            require_ready(connection.client, roots, progress)
        if len(models) > 1:
            task, evidence = infer_task(data_input, progress)
            progress.log_message(f"Task: {task}, as {target!r} holds {evidence}. Override with --task.")
        elif task is None and (task := next(iter(models))):
            progress.log_message(f"Task: {task}, as no other task accepts these parameters.")
        model, arguments = models[task], arguments | {"features": features or None, "drop": drop}
        model.fit(list(data), target, sample_weight, filters=filters, storage_options=storage_options, **arguments)
        model.save(out, storage_options=data_input.get_storage_options(out))
    if hasattr(model, "oob_score_"):
        click.echo(f"Out-of-bag {'accuracy' if task == 'classification' else 'R2'}: {model.oob_score_:.5g}")
    progress.log_message(f"Saved {location}.")


def _match_saved_model(
    model: BaseEnsemble, model_type: str, task: str | None, parameters: dict[str, object]
) -> tuple[str, str | None]:
    """Return the model type and task of the model that a warm start extends. Raise if the options conflict."""
    saved_type, saved_task = identify_model(model)
    description = f"warm_start=True extends the {type(model).__name__} at --out"
    if options.list_provided_options(["model_type"]) and model_type != saved_type:
        raise click.UsageError(f"{description}, which conflicts with --model {model_type}")
    if task not in (None, saved_task):
        raise click.UsageError(f"{description}, which conflicts with --task {task}")
    round_count = model.ensemble_.n_rounds
    if parameters.get("n_estimators", getattr(model, "n_estimators", None)) == round_count:
        raise click.UsageError(f"{description}; --set n_estimators must exceed its current {round_count}")
    return saved_type, saved_task
