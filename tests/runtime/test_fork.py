"""Fits in a forked child. Each scenario runs in a new interpreter, because forking the test process is unsafe."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="requires fork")]
PREAMBLE = """
import multiprocessing
import dask, dask.dataframe as dd, numpy as np, pandas as pd
from distributed import Client

dask.config.set({"ensembles.small-input-cells": 0, "ensembles.min-partition-rows": 100})

def make_frame(seed):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(400, 3)), columns=["key", "x", "y"])
    return dd.from_pandas(frame, npartitions=4).set_index("key")  # computes its divisions during optimization

def make_model():
    from dask_ensembles import GradientBoostingRegressor

    return GradientBoostingRegressor(2, random_state=0, verbose=False)

def fit_and_predict(seed=1):
    model = make_model().fit(make_frame(seed), "y")
    return model.notes_[0], model.predict(make_frame(seed)).compute().to_numpy().tolist()

def call_in_child(function):
    receiver, sender = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function()))
    child.start()
    child.join(90)
    child.kill()
    assert child.exitcode == 0, child.exitcode
    return receiver.recv()
"""
SCENARIOS = {
    "thread_pool": """
        fit_and_predict(0)
        assert call_in_child(fit_and_predict) == fit_and_predict()
    """,
    "first_import_in_child": """
        make_frame(0).compute()
        with Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
            assert "in this process" in call_in_child(fit_and_predict)[0]
    """,
    "client": """
        with Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
            fit_and_predict(0)
            child_note, child_predictions = call_in_child(fit_and_predict)
            parent_note, parent_predictions = fit_and_predict()
        assert "in this process" in child_note and "on the cluster" in parent_note
        assert child_predictions == parent_predictions
    """,
    "persisted_frame": """
        def get_error_message():
            try:
                make_model().fit(frame, "y")
            except Exception as error:
                return repr(error)

        with Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
            make_model().fit(frame := make_frame(0).persist(), "y")
            print(message := call_in_child(get_error_message))
            assert message
    """,
    "cross_validator": """
        from dask_ensembles import CrossValidator

        def evaluate():
            models = validator.evaluate(return_estimators=True).estimators
            return [model.predict(frame).tolist() for model in models]

        frame = make_frame(0).compute()
        dask.config.set({"ensembles.memory-budget": 1})
        with CrossValidator(make_model(), frame, "y", cv=2) as validator:
            assert evaluate() == call_in_child(evaluate) == evaluate()
    """,
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_forked_child_does_not_use_inherited_threads(scenario):
    subprocess.run([sys.executable, "-c", PREAMBLE + textwrap.dedent(SCENARIOS[scenario])], check=True, timeout=280)
