import dask
import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

from dask_ensembles import InputError
from dask_ensembles.dataset.groups import find_group_starts
from dask_ensembles.estimators.gradient_boosting import GradientBoostingRanker
from dask_ensembles.metrics.ndcg import compute_ndcg
from dask_ensembles.training_data import training_set
from tests.support import assert_same_model, fit_in_process, get_public_data_path, split_at_rows, write_shards


def make_searches(n_groups, seed=0):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 40, n_groups)
    frame = pd.DataFrame(rng.integers(0, 50, (sizes.sum(), 4)), columns=[*"abcd"])
    utility = frame.a * (frame.b > 20) + frame.c / 2 + rng.normal(0, 8, len(frame))
    return frame.assign(
        query=np.repeat(rng.permutation(n_groups), sizes).astype(str), y=np.digitize(utility, [30, 45, 60])
    )


def compute_mean_ndcg(scores, targets, groups):
    return compute_ndcg(
        np.asarray(scores, float), np.asarray(targets, float), find_group_starts(np.asarray(groups)), 10
    ).mean()


def test_ndcg_equals_scikit_learns_with_ties():
    rng = np.random.default_rng(0)
    scores, targets = rng.integers(0, 8, (30, 20)).astype(float), rng.integers(0, 4, (30, 20))
    assert compute_mean_ndcg(scores.ravel(), targets.ravel(), np.arange(600) // 20) == pytest.approx(
        ndcg_score(2**targets - 1, scores, k=10)
    )


def test_ranker_equals_lightgbm_without_tied_scores():
    frame = make_searches(150)
    X, base_margin, sizes = (
        frame[[*"abcd"]],
        np.random.default_rng(0).normal(size=len(frame)),
        np.diff(find_group_starts(frame["query"].to_numpy())),
    )
    lightgbm_ranker = lightgbm.LGBMRanker(
        n_estimators=3,
        max_depth=3,
        min_child_samples=0,
        min_data_in_bin=1,
        min_child_weight=1,
        reg_lambda=1,
        verbose=-1,
    )
    ranker = GradientBoostingRanker(3, max_depth=3, min_samples_leaf=1, min_child_weight=1).fit(
        frame, "y", group="query", base_margin=base_margin
    )
    expected = lightgbm_ranker.fit(X, frame.y, group=sizes, init_score=base_margin).predict(X)
    np.testing.assert_allclose(ranker.predict(X, base_margin=0), expected, atol=1e-4)


def test_groups_may_span_files_and_blocks(client, tmp_path, monkeypatch):
    frame = pd.concat(
        [
            make_searches(60),
            make_searches(20, seed=1).assign(query="long"),
            make_searches(30).assign(query=lambda f: "z" + f["query"]),
        ]
    )

    def make_model():
        return GradientBoostingRanker(5, early_stopping=True, validation_fraction=0.3, subsample=0.5, random_state=0)

    reference = fit_in_process(make_model(), frame[frame.d > 3], "y", group="query")
    monkeypatch.setattr(training_set, "MAX_BLOCK_ROWS", 256)
    path = write_shards(tmp_path, *split_at_rows(frame, range(130, len(frame), 130)))
    with dask.config.set({"ensembles.min-partition-rows": 10}):
        fitted = make_model().fit(path, "y", group="query", filters=[("d", ">", 3)])
    assert_same_model(fitted, reference)
    assert fitted.evals_result_ == reference.evals_result_
    assert_same_model(
        make_model().fit(
            frame[frame.d > 3][[*"abcd"]], frame.y[frame.d > 3], group=frame["query"][frame.d > 3].to_numpy()
        ),
        reference,
    )


def test_the_monitored_metric_is_ndcg():
    test = make_searches(50, seed=1)
    model = GradientBoostingRanker(20, early_stopping=False, scoring=["loss", "ndcg@3"]).fit(
        make_searches(200), "y", group="query", eval_set=[test]
    )
    curve = model.evals_result_["validation_0"]["ndcg@10"]
    assert curve[-1] == pytest.approx(compute_mean_ndcg(model.predict(test), test.y, test["query"]))
    assert curve[-1] > 0.85


def test_invalid_groups_raise(tmp_path):
    frame = make_searches(40)
    path = write_shards(tmp_path, frame[:300], frame[300:], frame[:1])
    with pytest.raises(InputError, match=rf"query '{frame['query'][0]}' reappears in .*part-2"):
        GradientBoostingRanker(1).fit(path, "y", group="query")
    with pytest.raises(InputError, match="needs group"):
        GradientBoostingRanker(1).fit(frame, "y")
    with pytest.raises(InputError, match="more than 10,000 rows"):
        GradientBoostingRanker(1).fit(np.zeros((10_001, 1)), np.ones(10_001), group=np.zeros(10_001))
    with pytest.raises(InputError, match="needs a relevance"):
        GradientBoostingRanker(1).fit(frame.assign(y=-1), "y", group="query")


@pytest.mark.slow
def test_real_data_ndcg_matches_lightgbm():
    X = pd.read_parquet(get_public_data_path("real/lambdarank.parquet"))
    y, groups = X.pop("relevance"), X.pop("query_id").to_numpy()
    scores = []
    for fold in range(5):
        test = pd.factorize(groups)[0] % 5 == fold
        ranker = GradientBoostingRanker(100, max_leaf_nodes=31).fit(X[~test], y[~test], group=groups[~test])
        lightgbm_ranker = lightgbm.LGBMRanker(reg_lambda=1, verbose=-1).fit(
            X[~test], y[~test], group=np.diff(find_group_starts(groups[~test]))
        )
        scores.append(
            [compute_mean_ndcg(fitted.predict(X[test]), y[test], groups[test]) for fitted in (ranker, lightgbm_ranker)]
        )
    print("NDCG@10, ours and LightGBM's:", means := np.mean(scores, axis=0))
    assert means[0] > means[1] - 0.01
