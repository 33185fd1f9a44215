"""Checkpoints: a fit's progress, saved periodically so that repeating the same call resumes it."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial

from dask.utils import parse_timedelta

from dask_ensembles.errors import DivergenceError, ModelFileError
from dask_ensembles.io.location import Location
from dask_ensembles.io.output_files import check_writable
from dask_ensembles.model.ensemble import Ensemble
from dask_ensembles.model.serialization.codec import deserialize_ensemble, serialize_ensemble
from dask_ensembles.model.serialization.external import load_checkpoint_member
from dask_ensembles.model.serialization.file_format import (
    Document,
    read_payload,
    translate_format_errors,
    write_payload,
)
from dask_ensembles.settings import get_setting

type Snapshot = tuple[Ensemble, Document]  # the trees so far, and the trainer's state

_MIN_INTERVAL_PER_SAVE_TIME = 10  # a large forest is saved less often, so that saving takes at most 10% of the time
_deferred_removals: ContextVar[list[Location] | None] = ContextVar("deferred checkpoint removals", default=None)


@contextlib.contextmanager
def defer_checkpoint_removal() -> Iterator[None]:
    """Remove the checkpoints of completed fits only when the whole block, such as fit and save, has succeeded."""
    locations: list[Location] = []
    token = _deferred_removals.set(locations)
    try:
        yield
    finally:
        _deferred_removals.reset(token)
    for location in locations:
        _remove_file(location)


def _remove_file(location: Location) -> None:
    with contextlib.suppress(FileNotFoundError):
        location.filesystem.rm_file(location.path)


def _format_setting(value: object) -> str:
    """Return `repr(value)` without memory addresses, which differ in the process that resumes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


class Checkpoint:
    """The checkpoint file of one fit. With `location=None`, nothing is loaded or saved.

    If the file exists and has the same `settings`, it provides `ensemble`, `state` and `seed`.
    `member` is the estimator that the fit clones, if any. It determines which third-party types are trusted.
    """

    def __init__(
        self, location: Location | None, settings: Mapping[str, object], seed: int, member: object = None
    ) -> None:
        self.location, self.seed = location, seed
        self.ensemble: Ensemble | None = None
        self.state: Document = {}
        self._snapshot_functions: list[Callable[[], Snapshot | None]] = []
        self._settings = json.loads(json.dumps(settings, default=_format_setting))
        self._fingerprint = ""
        self._interval = parse_timedelta(get_setting("checkpoint-interval"))
        self._next_save_time = time.monotonic() + self._interval
        if location is not None:
            check_writable(location)
            with contextlib.suppress(FileNotFoundError):
                self._load_progress(location, read_payload(location), member)

    def _load_progress(self, location: Location, document: Document, member: object) -> None:
        if document.get("kind") != "checkpoint":
            raise self._build_error("is a finished model, not a checkpoint")
        with translate_format_errors(location):
            self.seed, self._fingerprint = int(document["seed"]), document["fingerprint"]
            stored_settings = document["settings"].items()
        for name, value in stored_settings:
            if repr(self._settings.get(name)) != repr(value):  # by repr, because 1 is a count and 1.0 a fraction
                raise self._build_error(f"is the checkpoint of a fit with other settings ({name} was {value!r})")
        with translate_format_errors(location):
            load_member = partial(load_checkpoint_member, prototype=member)
            self.ensemble = deserialize_ensemble(document["ensemble"], load_member)
            self.state = dict(document["state"])

    def _build_error(self, problem: str) -> ModelFileError:
        return ModelFileError(f"{self.location} {problem}. Delete it, or choose another path for the checkpoint")

    def verify_fingerprint(self, fingerprint: str) -> None:
        """Record the data's `fingerprint`, and raise ModelFileError if the loaded checkpoint has another."""
        if self.ensemble is not None and self._fingerprint != fingerprint:
            raise self._build_error("is the checkpoint of a fit on other data")
        self._fingerprint = fingerprint

    @contextlib.contextmanager
    def save_periodically(self, take_snapshot: Callable[[], Snapshot | None]) -> Iterator[Callable[[], None]]:
        """Yield a function that saves a snapshot if one is due. An error or interrupt in the block also saves one."""
        self._snapshot_functions.append(take_snapshot)
        try:
            yield lambda: self._save_snapshot(take_snapshot) if time.monotonic() >= self._next_save_time else None
        except DivergenceError:  # the trees are unusable, and their checkpoint would reject a lower learning_rate
            raise
        except BaseException as error:
            try:
                self._save_snapshot(self._take_latest_snapshot)
            except Exception as save_error:
                error.add_note(f"The checkpoint {self.location} could not be saved: {save_error}")
            raise

    def _take_latest_snapshot(self) -> Snapshot | None:
        """Return the snapshot of the last stage that has trees, which may be a finished trial."""
        return next(filter(None, (take_snapshot() for take_snapshot in reversed(self._snapshot_functions))), None)

    def _save_snapshot(self, take_snapshot: Callable[[], Snapshot | None]) -> None:
        start = time.monotonic()
        if self.location is None or (snapshot := take_snapshot()) is None:
            return
        identity = {"settings": self._settings, "seed": self.seed, "fingerprint": self._fingerprint}
        progress = {"ensemble": serialize_ensemble(snapshot[0]), "state": snapshot[1]}
        write_payload(self.location, {"kind": "checkpoint", **identity, **progress})
        self._next_save_time = start + max(self._interval, _MIN_INTERVAL_PER_SAVE_TIME * (time.monotonic() - start))

    def discard_progress(self) -> None:
        """Discard the progress in memory, because the training data has changed."""
        self.ensemble, self.state, self._snapshot_functions = None, {}, []

    def mark_complete(self) -> None:
        """Remove the file, now or at the end of `defer_checkpoint_removal`."""
        if self.location is not None:
            deferred = _deferred_removals.get()
            (_remove_file if deferred is None else deferred.append)(self.location)
