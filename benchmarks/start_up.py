"""A first small fit in a new process: with no compiled kernels, and with them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import check_target, compare_medians, time_call

IMPORTS = "import sklearn.ensemble, dask.dataframe, distributed"
FIT = """
from sklearn.datasets import load_breast_cancer
from dask_ensembles import GradientBoostingClassifier
GradientBoostingClassifier(100).fit(*load_breast_cancer(return_X_y=True))
"""


def run_benchmark(root: Path, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        caches = []

        def measure_run(program: str, has_empty_cache: bool = False) -> dict[str, float]:
            caches.extend([tempfile.mkdtemp(dir=directory)] if has_empty_cache else [])
            environment = os.environ | {"NUMBA_CACHE_DIR": caches[-1]}
            return {
                "seconds": time_call(
                    lambda: subprocess.run([sys.executable, "-c", program], env=environment, check=True)
                )[0]
            }

        runs = {
            "new machine": lambda: measure_run(FIT, True),
            "later": lambda: measure_run(FIT),
            "imports": lambda: measure_run(IMPORTS),
        }
        seconds = compare_medians(runs, repeats)["seconds"]
    check_target("A first fit on a new machine, seconds", seconds["new machine"], at_most=20)
    check_target(
        "A later first fit, over importing scikit-learn and Dask", seconds["later"] / seconds["imports"], at_most=1.5
    )
