"""Train a bagging ensemble of any scikit-learn estimator."""

from collections.abc import Iterator

from sklearn.base import BaseEstimator

from dask_ensembles.features.raw_values import estimate_raw_row_bytes
from dask_ensembles.fit_context import FitContext
from dask_ensembles.forest.bootstrap import BootstrapConfig
from dask_ensembles.forest.raw_samples import check_sample_fits
from dask_ensembles.forest.trainer import ForestOptions, ForestParameters, ForestTrainer, draw_feature_subspace
from dask_ensembles.meta.member_fitting import (
    MemberFitTask,
    check_weight_support,
    clone_as_member,
    fit_external_members,
)
from dask_ensembles.model.external import (
    PREDICT,
    PREDICT_PROBA,
    ExternalAggregator,
    ExternalChunkBuilder,
    ExternalMember,
)


class ExternalBaggingTrainer(ForestTrainer):
    """A forest trainer that fits clones of `estimator` instead of growing trees."""

    chunk_builder_class = ExternalChunkBuilder

    def __init__(
        self, context: FitContext, parameters: ForestParameters, options: ForestOptions, estimator: BaseEstimator
    ) -> None:
        super().__init__(context, parameters, options)
        self.estimator = estimator

    def resolve_auto_draws(self) -> int:
        return self.n_rows  # the cap is derived from the size of our trees

    def build_aggregator(self) -> ExternalAggregator:
        method = PREDICT_PROBA if not self.options.hard_votes and hasattr(self.estimator, PREDICT_PROBA) else PREDICT
        return ExternalAggregator.build_from_schema(self.data.schema, self.data.classes, method)

    def fit_members(self, sampling: BootstrapConfig, indices: range) -> Iterator[ExternalMember]:
        runtime, data, seed, tasks = self.context.runtime, self.data, sampling.seed, []
        if not sampling.replace:
            check_weight_support(self.estimator, data)
        row_bytes = estimate_raw_row_bytes(data.schema)
        check_sample_fits(runtime, sampling.n_draws or data.n_rows, row_bytes, type(self.estimator).__name__)
        for index in indices:
            member = clone_as_member(self.estimator, data.classes, seed, index, keep_seeds=False)
            features = draw_feature_subspace(seed, index, len(data.schema.features), self.options.features_per_tree)
            tasks.append(MemberFitTask.build_for_data(member, data, features, index, sampling.replace))
        return fit_external_members(runtime, data, sampling, tasks)
