"""Time estimates in progress output."""

from types import SimpleNamespace

import pytest

from dask_ensembles import progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds, perf_counter=float))
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    return clock


def test_estimate_excludes_slow_first_step(clock, capsys):
    with progress.Progress(True).track_phase("Boosting", 100, "trees") as phase:
        for seconds in (60, 1):
            clock.seconds += seconds
            phase.advance_steps()
    assert capsys.readouterr().err.splitlines() == [
        "Boosting: 1/100 trees [01:00 elapsed, ? remaining]",
        "Boosting: 2/100 trees [01:01 elapsed, 01:38 remaining]",
    ]


def test_estimate_excludes_later_compilation(clock, capsys):
    with progress.Progress(True).track_phase("Boosting", 10, "trees") as phase:
        for seconds in (1, 60, 1):
            if seconds == 60:
                progress.report_compilation()
            clock.seconds += seconds
            phase.advance_steps(detail="loss {0.5}")
    assert capsys.readouterr().err.splitlines()[-2:] == [
        "Boosting: 2/10 trees, loss {0.5} [01:01 elapsed, ? remaining]",
        "Boosting: 3/10 trees, loss {0.5} [01:02 elapsed, 00:07 remaining]",
    ]
