"""From Parquet to predictions on a Dask cluster, with early stopping by time and a checkpoint."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import Client

from dask_ensembles import GradientBoostingRegressor, RandomForestRegressor


def write_sales(directory: Path, n_rows: int = 50_000) -> None:
    rng = np.random.default_rng(0)
    sales = pd.DataFrame(
        {
            "id": range(n_rows),
            "month": rng.integers(1, 13, n_rows),
            "shop": rng.choice(["north", "south", "harbour", None], n_rows),
            "price": rng.uniform(1, 10, n_rows),
        }
    )
    sales["units"] = rng.poisson(40 / sales["price"] * np.where(sales["shop"] == "harbour", 2, 1))
    sales.to_parquet(directory, partition_cols=["month"], index=False)


# For a real cluster: Client("tcp://scheduler:8786"), with the data and the output on storage that its workers share.
if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Client(n_workers=2, dashboard_address="127.0.0.1:0"):
        write_sales(data := Path(directory, "sales"))
        past, future = [("month", "<", 12)], [("month", "==", 12)]

        boosting = GradientBoostingRegressor(500, checkpoint=Path(directory, "progress"))
        boosting.fit(data, "units", drop=["id"], filters=past, validation_filter=[("month", "==", 11)])
        print(f"Boosting stopped at {boosting.n_estimators_} trees.\n{boosting.evaluate(data, filters=future)}\n")

        forest = RandomForestRegressor(50, min_samples_leaf=20, oob_score=True).fit(
            data, "units", drop=["id"], filters=past
        )
        print(f"A forest's out-of-bag R2: {forest.oob_score_:.3f}\n")

        predictions = boosting.predict(data, keep=["id"], filters=future)  # lazy
        predictions.to_parquet(Path(directory, "predictions"))
        print(pd.read_parquet(Path(directory, "predictions")).head())
