"""Train a gradient boosting model: resolve the "auto" parameters, run any tuning trials, then run the final fit.

`BoostingTrainer` configures each run, `driver` follows it from the client, and `loop` runs its rounds.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dask_ensembles.boosting.auto_parameters import (
    DEFAULT_PARAMETERS,
    ROUND_COUNT_PARAMETERS,
    AutoParameterResolver,
    DataShape,
    Settings,
    TrialResult,
)
from dask_ensembles.boosting.driver import (
    BoostingDriver,
    EvalsResult,
    build_row_weighting,
    can_pack_features,
    get_validation_set_names,
    reduce_blocks_once,
    restore_history,
)
from dask_ensembles.boosting.grower.constraints import InteractionConstraints, resolve_monotone_signs
from dask_ensembles.boosting.grower.grower import GrowerConfig
from dask_ensembles.boosting.grower.nodes import SplitConstraints
from dask_ensembles.boosting.history import CannotValidateError, EarlyStoppingConfig, TrainingHistory
from dask_ensembles.boosting.leaf_refit import HuberLoss
from dask_ensembles.boosting.loop import BoostingConfig, run_boosting_loop
from dask_ensembles.boosting.row_sampling import RowSamplingConfig
from dask_ensembles.boosting.row_state import RowStateConfig
from dask_ensembles.boosting.target_encoding.encoder import (
    OrderedTargetEncoder,
    find_high_cardinality_features,
    fit_target_encodings,
)
from dask_ensembles.boosting.target_encoding.row_overlap import EncodingRecord, record_encoded_rows, restore_encodings
from dask_ensembles.dataset.targets import BASE_MARGIN, count_outputs
from dask_ensembles.errors import InputError
from dask_ensembles.features.schema import Schema
from dask_ensembles.fit_context import FitContext, resolve_feature_count
from dask_ensembles.losses.base import Loss
from dask_ensembles.metrics.monitoring import resolve_scoring
from dask_ensembles.model.aggregators import ADDITIVE_AGGREGATORS
from dask_ensembles.model.ensemble import EXP, Aggregator, Ensemble
from dask_ensembles.training_data.folds import count_training_rows

UNLIMITED_DEPTH = 2**31


class BoostingResult(NamedTuple):
    """A fitted ensemble, and the values of the estimator's fitted attributes of the same names."""

    ensemble: Ensemble
    evals_result: EvalsResult
    training_loss: np.ndarray
    encoding_records: list[EncodingRecord]
    settings: Settings


class BoostingTrainer:
    """One fit of gradient boosting.

    `parameters` holds the estimator's parameters that are not "auto". `previous_settings` and `encoding_records` come
    from the result that a warm start continues, and are otherwise empty.
    """

    def __init__(
        self,
        context: FitContext,
        loss: Loss,
        parameters: Mapping[str, Any],
        previous_settings: Settings,
        encoding_records: Sequence[EncodingRecord],
    ) -> None:
        self._context, self._data, self._loss, self._parameters = context, context.data, loss, parameters
        self._previous_settings, self._encoding_records = previous_settings, encoding_records
        self._reduce_blocks = partial(reduce_blocks_once, context)
        self._encodings: dict[tuple[float, int, str], tuple[Schema, OrderedTargetEncoder]] = {}
        self._trials = [TrialResult(*trial) for trial in context.checkpoint.state.get("trials", [])]
        self._n_restored_trials = len(self._trials)

    def train_model(self) -> BoostingResult:
        """Resolve the settings and fit the final model."""
        record_message = self._context.progress.record_message
        if (scale := self._data.weight_scale) != 1:
            record_message(f"Multiplied sample_weight by {scale:g}: its mean is small relative to the regularization.")
        settings = self._resolve_settings()
        self._encodings.clear()  # frees those of the trials
        driver, history = self._prepare_run("Boosting", settings)
        ensemble = driver.run_rounds(history, self._parameters["callback"], self._trials)
        if history.stopping and ensemble.n_rounds < driver.n_rounds:
            record_message(f"Early stopping kept the best {ensemble.n_rounds} of {history.n_rounds} rounds.")

        schema, encoder = self._fit_encoder(settings)
        records = record_encoded_rows(self._reduce_blocks, schema, encoder, self._encoding_records)
        if history.start is not None and isinstance(history.start.loss, HuberLoss):
            settings["huber_delta"] = history.start.loss.delta
        settings["target_statistics"] = [
            [schema.features[i].name for i in encoding.sources] for encoding in schema.target_encodings
        ]
        settings["n_estimators"] = ensemble.n_rounds
        settings["is_tuned"] = self._previous_settings.get("is_tuned") or "n_estimators" not in self._parameters
        training_loss = np.array(history.training).reshape(-1, 2)
        return BoostingResult(ensemble, driver.get_evals_result(history), training_loss, records, settings)

    def _resolve_settings(self) -> Settings:
        """Return a value for each parameter that may be "auto", after running any remaining tuning trials."""
        data, previous, provided = self._data, self._previous_settings, dict(self._parameters)
        if continues_tuned_fit := previous.get("is_tuned"):
            provided = {
                key: previous[key] for key in DEFAULT_PARAMETERS if key not in ROUND_COUNT_PARAMETERS
            } | provided
        has_validation = len(data.datasets) > 1
        has_high_cardinality = bool(find_high_cardinality_features(data.schema.layout).any())
        shape = DataShape(count_training_rows(data), count_outputs(data.classes), has_validation, has_high_cardinality)
        resolver = AutoParameterResolver(provided, shape, self._loss)
        for trial_settings in resolver.plan_trials()[len(self._trials) :]:
            self._trials.append(self._run_trial(trial_settings))
        settings = resolver.resolve_parameters(self._trials)
        if continues_tuned_fit and settings["validation_fraction"] and "validation_fraction" not in provided:
            # The same fraction holds out the same rows, which the earlier trees did not train on.
            settings["validation_fraction"] = previous["validation_fraction"] or settings["validation_fraction"]
        if "n_estimators" not in provided:
            bound = "up to " if settings["n_iter_no_change"] else ""
            self._context.progress.record_message(
                f"Chose {bound}{settings['n_estimators']} rounds at a learning rate of {settings['learning_rate']}."
            )
        elif provided["scoring"] != "loss" and not has_validation and not settings["validation_fraction"]:
            raise InputError(
                f"scoring needs validation rows; got scoring={provided['scoring']!r} and none. "
                "Pass an eval_set, or set early_stopping=True"
            )
        return settings

    def _run_trial(self, settings: Settings) -> TrialResult:
        try:
            driver, history = self._prepare_run("Trying", settings)
            driver.run_rounds(history, trials=list(self._trials))
            return TrialResult(history.best_round, history.best_loss)
        except CannotValidateError:
            return TrialResult(0, 0.0)

    def _prepare_run(self, phase_name: str, settings: Settings) -> tuple[BoostingDriver, TrainingHistory]:
        """Return the driver of a trial or of the final fit, and the history that it starts from."""
        context, data, loss = self._context, self._data, self._loss
        schema, encoder = self._fit_encoder(settings)
        resumes = len(self._trials) == self._n_restored_trials  # a checkpoint's trees belong to the first run after it
        if resumes and (saved := context.checkpoint.ensemble) is not None:
            saved_fingerprints = [encoding.fingerprint for encoding in saved.aggregator.schema.target_encodings]
            if saved_fingerprints != [encoding.fingerprint for encoding in schema.target_encodings]:
                context.progress.emit_warning(
                    "Discarding the checkpoint's trees: its target statistics differ from this fit's."
                )
                context.checkpoint.discard_progress()
        set_names = get_validation_set_names(context, encoder.weighting)
        config = self._build_loop_config(settings, schema, encoder, len(set_names))

        def build_aggregator(history: TrainingHistory, n_rounds: int) -> Aggregator:
            assert history.baseline is not None
            aggregator_class = ADDITIVE_AGGREGATORS[loss.aggregation_type]
            return aggregator_class(schema, data.classes, loss.aggregation_type, history.baseline, data.offset_columns)

        stopping = None
        if n_iter_no_change := settings["n_iter_no_change"]:
            stopping = EarlyStoppingConfig(
                n_iter_no_change, self._parameters["tol"], config.metrics[0].higher_is_better
            )
        loop, metric_names = partial(run_boosting_loop, config), [metric.name for metric in config.metrics]
        driver = BoostingDriver(
            context, phase_name, loop, build_aggregator, config.n_rounds, metric_names, set_names, loss.metric
        )
        return driver, restore_history(context, stopping, resumes)

    def _fit_encoder(self, settings: Settings) -> tuple[Schema, OrderedTargetEncoder]:
        """Return the schema with any target encodings, and their encoder. Both are cached by validation split."""
        fraction, draw = settings["validation_fraction"] or 0.0, settings.get("draw", 0)
        if (key := (fraction, draw, settings["categorical_encoding"])) not in self._encodings:
            data, schema = self._data, self._data.schema
            weighting = build_row_weighting(self._context, self._parameters.get("class_weight"), fraction, draw)
            encoder = OrderedTargetEncoder.build_from_schema(schema, weighting)
            if settings["categorical_encoding"] != "native":
                encoder = fit_target_encodings(
                    self._reduce_blocks,
                    encoder,
                    data.weighted_row_count,
                    is_classifier=data.classes is not None,
                    is_rate=self._loss.aggregation_type == EXP,
                    use_crosses=self._parameters["interaction_cst"] is None,
                )
                schema = dataclasses.replace(schema, target_encodings=encoder.target_encodings)
            encoder = restore_encodings(self._reduce_blocks, schema, encoder, self._encoding_records)
            self._encodings[key] = schema, encoder
        return self._encodings[key]

    def _build_loop_config(
        self, settings: Settings, schema: Schema, encoder: OrderedTargetEncoder, n_validation_sets: int
    ) -> BoostingConfig:
        data, n_trees, scoring = self._data, count_outputs(self._data.classes), self._parameters["scoring"]
        can_pack, encode_block = can_pack_features(self._context), encoder if schema.target_encodings else None
        row_config = RowStateConfig(encoder.weighting, schema.layout, n_trees, n_trees, can_pack, encode_block)
        mean_weight = data.class_weight_totals.sum() * data.weight_scale / data.weighted_row_count
        metric_names = [scoring] if isinstance(scoring, str) else scoring
        features = encoder.get_usable_features(settings["categorical_encoding"] == "auto", data.weighted_row_count)
        features_per_tree = resolve_feature_count(float(self._parameters["colsample_bytree"]), len(features))
        return BoostingConfig(
            loss=self._loss,
            metrics=[resolve_scoring(name, self._loss, data.n_classes or 0, mean_weight) for name in metric_names],
            has_intercept=BASE_MARGIN not in data.offset_columns,
            row_config=row_config,
            grower_config=self._build_grower_config(settings, schema, row_config, features_per_tree),
            n_rounds=settings["n_estimators"],
            learning_rate=float(settings["learning_rate"]),
            sampling=RowSamplingConfig(settings["sampling"], float(settings["subsample"])),
            features=features,
            features_per_tree=features_per_tree,
            n_validation_sets=n_validation_sets,
        )

    def _build_grower_config(
        self, settings: Settings, schema: Schema, row_config: RowStateConfig, features_per_tree: int
    ) -> GrowerConfig:
        parameters, interactions = self._parameters, None
        signs = resolve_monotone_signs(parameters["monotonic_cst"], schema)
        if signs.any() and row_config.n_trees > 1:
            raise InputError(f"monotonic_cst supports regression or two classes; got {row_config.n_trees} classes")
        if parameters["interaction_cst"] is not None:
            interactions = InteractionConstraints.build_from_parameter(parameters["interaction_cst"], schema)
        constraints = SplitConstraints(
            l1=float(parameters["l1_regularization"]),
            l2=float(settings["l2_regularization"]),
            max_delta_step=float(settings["max_delta_step"] or math.inf),
            min_split_gain=float(parameters["min_split_gain"]),
            min_child_weight=float(parameters["min_child_weight"]),
            min_samples_leaf=int(settings["min_samples_leaf"]),
        )
        return GrowerConfig(
            layout=schema.layout,
            seed=row_config.weighting.seed,
            n_rows=row_config.weighting.n_rows,
            n_roots=row_config.n_trees,
            max_depth=settings["max_depth"] or UNLIMITED_DEPTH,
            constraints=constraints,
            monotonic_signs=signs,
            features_per_node=resolve_feature_count(settings["max_features"], features_per_tree),
            policy=settings["grow_policy"],
            max_leaves=settings["max_leaf_nodes"],
            interactions=interactions,
        )
