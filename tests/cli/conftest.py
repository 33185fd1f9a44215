import signal

import pytest
from click.testing import CliRunner

from dask_ensembles.cli.main import main
from tests.support import split_frame, write_shards


@pytest.fixture
def run_cli(table, tmp_path, monkeypatch):
    """Return a function that runs a command in a directory containing `data`, by default without a cluster."""
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "data", *split_frame(table, 3))

    def run_cli(line, *arguments, succeeds=True):
        cluster = [] if "--scheduler" in line or "--workers" in line else ["--workers", "0"]
        result = CliRunner().invoke(main, [*line.split(), *arguments, *cluster], catch_exceptions=False)
        assert (result.exit_code == 0) == succeeds, result.output
        return result

    handlers = {signum: signal.getsignal(signum) for signum in signal.Signals if signum.name in ("SIGTERM", "SIGHUP")}
    yield run_cli
    for signum, handler in handlers.items():
        signal.signal(signum, handler)
