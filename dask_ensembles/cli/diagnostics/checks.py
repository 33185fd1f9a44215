"""Preflight checks: the scheduler and workers have the client's software, and every worker can read the data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from dask.utils import format_bytes
from distributed import Client, Worker

from dask_ensembles.cli.diagnostics.worker_info import (
    CLIENT,
    OK,
    PROBLEM,
    WARNING,
    CheckResult,
    WorkerFailure,
    format_count,
    get_package_versions,
    get_source_digests,
    group_by_response,
    list_workers,
    measure_resources,
    query_workers,
    report_failures,
)
from dask_ensembles.errors import ClusterError, InputError
from dask_ensembles.io.listing import DataFile, list_files
from dask_ensembles.io.location import Location
from dask_ensembles.io.parquet import ParquetFragment
from dask_ensembles.progress import Progress
from dask_ensembles.runtime.selection import open_runtime

MUST_MATCH = ("python", "dask", "distributed")  # their messages and pickles change between versions
SHOULD_MATCH = ("numba", "numpy", "pandas", "pyarrow")
SAMPLE_FILE_COUNT = 3  # per worker; reading every footer on every worker can take longer than the fit
type Listing = tuple[int, int, list[DataFile]]  # the file count, their total bytes, and a sample of the files


def run_preflight_checks(client: Client | None, roots: Sequence[Location], progress: Progress) -> Iterator[CheckResult]:
    """Run the checks that read no rows, waiting for a worker if there is none. A software problem ends them."""
    with ExitStack() as stack:
        if not list_workers(client):
            # An open runtime makes an adaptive cluster scale up, and describing it waits for a worker.
            stack.enter_context(open_runtime(progress)).describe_location()
        software = [] if client is None else check_software(client)
        yield from software
        if not any(result.status == PROBLEM for result in software):
            yield from check_access(client, roots)
            yield from report_failures(query_workers(client, measure_resources), "cannot write scratch files")


def require_ready(client: Client | None, roots: Sequence[Location], progress: Progress) -> None:
    """Run the preflight checks, emit their warnings, and raise `ClusterError` for the first problem."""
    results = list(run_preflight_checks(client, roots, progress))
    for result in results:
        if result.status == PROBLEM:
            raise ClusterError(result.text)
        if result.status == WARNING:
            progress.emit_warning(f"{result.text}.")


def check_software(client: Client) -> list[CheckResult]:
    """Compare the library versions and the source of this package between the client and the cluster."""
    results = list(compare_versions(get_package_versions(client, [*MUST_MATCH[1:], *SHOULD_MATCH])))
    if any(result.status == PROBLEM for result in results):
        return results
    digests = get_source_digests(client)
    for digest, names in group_by_response(digests).items():
        if digest != digests[CLIENT]:
            problem = "dask-ensembles is missing" if digest is None else "another version of dask-ensembles is"
            results.append(CheckResult(PROBLEM, f"{problem} on {names}; install the client's there"))
    processes = f"the client, the scheduler and {format_count(len(digests) - 2, 'worker')}"
    return results or [CheckResult(OK, f"{processes} have the same dask-ensembles, Python and libraries")]


def compare_versions(versions: Mapping[str, Mapping[str, str | None]]) -> Iterator[CheckResult]:
    """Yield each difference from the client in `versions`, which is indexed by process and then by package."""
    for package in (*MUST_MATCH, *SHOULD_MATCH):
        by_process = {name: packages.get(package) for name, packages in versions.items()}
        if package == "python":
            by_process = {name: ".".join(str(version).split(".")[:2]) for name, version in by_process.items()}
        for version, names in group_by_response(by_process).items():
            if version != by_process[CLIENT]:
                status = PROBLEM if package in MUST_MATCH or version is None else WARNING
                yield CheckResult(
                    status, f"{package} is {version or 'missing'} on {names}, but {by_process[CLIENT]} on {CLIENT}"
                )


def check_access(client: Client | None, roots: Sequence[Location]) -> list[CheckResult]:
    """List `roots` on one worker, and open a sample of the files on all. The client needs no access."""
    list_data = partial(_list_data, roots)
    responses = query_workers(client, list_data, list_workers(client)[:1])
    if all(isinstance(response, WorkerFailure) for response in responses.values()):
        responses = query_workers(client, list_data)
    if listing := next((response for response in responses.values() if not isinstance(response, WorkerFailure)), None):
        n_files, n_bytes, sample = listing
        opened = query_workers(client, partial(_open_files, sample))
        files = f"{format_count(n_files, 'file')}, {format_bytes(n_bytes)}"
        success = CheckResult(OK, f"{format_count(len(opened), 'worker')} can read the data ({files})")
        return list(report_failures(opened, "cannot read the data")) or [success]
    return list(report_failures(responses, "cannot read the data"))


def _list_data(roots: Sequence[Location], worker: Worker | None) -> Listing:
    files = [file for file in list_files(roots) if file.size]
    indices = {step * (len(files) - 1) // (SAMPLE_FILE_COUNT - 1) for step in range(SAMPLE_FILE_COUNT)} if files else ()
    return len(files), sum(file.size for file in files), [files[i] for i in sorted(indices)]


def _open_files(files: Sequence[DataFile], worker: Worker | None) -> None:
    """Raise unless each of `files` exists here, with the listed size and a readable Parquet footer."""
    for file in files:
        filesystem = file.location.filesystem
        filesystem.invalidate_cache()
        try:
            size = filesystem.size(file.location.path)
        except FileNotFoundError:
            raise InputError(f"{file.location} does not exist there, but does on another worker") from None
        if size != file.size:
            raise InputError(f"{file.location} has {size:,} bytes there, and {file.size:,} on another worker")
        ParquetFragment(file, None)
