"""The entry point. Commands import their dependencies when they run, so that help and usage errors are fast."""

import gc
import signal
import sys
import warnings
from typing import Unpack

import click

import dask_ensembles
from dask_ensembles.cli import options
from dask_ensembles.cli.check import check
from dask_ensembles.cli.cluster_setup import ClusterOptions, connect_to_cluster
from dask_ensembles.cli.inspect_model import convert, describe, export, report
from dask_ensembles.cli.predict import evaluate, predict
from dask_ensembles.cli.train import train
from dask_ensembles.errors import ClusterError, InputError, ModelFileError

FULL_COLLECTION_THRESHOLD = 100


class _ErrorReportingGroup(click.Group):
    def invoke(self, context: click.Context) -> object:
        """Run the command, and report user errors in one line without a traceback."""
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                warnings.filterwarnings(
                    "ignore", "Sending large graph"
                )  # the graph contains the model, which workers need
                return super().invoke(context)
        except click.UsageError as error:
            error.ctx = None
            raise
        except (InputError, ModelFileError, ClusterError, OSError, ImportError) as error:
            raise click.ClickException(" ".join(str(error).split())) from error
        except Exception as error:
            if not type(error).__module__.startswith("botocore"):  # s3fs propagates credential and endpoint errors
                raise
            raise click.ClickException(f"S3: {error}") from error


def _exit_on_signal(signal_number: int, frame: object) -> None:
    sys.exit(128 + signal_number)


@click.group(cls=_ErrorReportingGroup)
@click.version_option(dask_ensembles.__version__)
def main() -> None:
    """Train tree ensembles on Parquet data, on this machine or on a Dask cluster."""
    # Imports create many long-lived objects, which frequent full collections would scan repeatedly.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)
    # Batch schedulers end a job with SIGTERM. As with Ctrl-C, SystemExit saves the checkpoint and closes the cluster.
    signal.signal(signal.SIGTERM, _exit_on_signal)
    # Likewise when the connection to a login node drops, unless nohup ignores the signal.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, _exit_on_signal)


@main.command(cls=options.StrictCommand)
@options.cluster_options
def demo(quiet: bool, **cluster: Unpack[ClusterOptions]) -> None:
    """Train gradient boosting and a random forest on a year of New York's flights."""
    from dask_ensembles.cli.demo import run_demo

    with connect_to_cluster(**cluster):
        run_demo(verbose=not quiet)


for command in (train, check, predict, evaluate, describe, report, export, convert):
    main.add_command(command)
