"""Progress reporting: a bar in a terminal or notebook, plain lines in a log, and the messages kept in `notes_`."""

import bisect
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from dask_ensembles.errors import DataWarning

QUIET_SECONDS = 3.0
SECONDS_BETWEEN_LINES = 10.0
_COMPILATION_MESSAGE = "Compiling kernels for this machine. This takes several seconds and happens once."
# Phase names are keys of `timings_` in model files, so a clearer title is only displayed.
PHASE_TITLES = {
    "Surveying": "Scanning data",
    "Trying": "Tuning",
    "Growing": "Growing trees",
    "Varying columns": "Partial dependence",
}
_active_phases: list[ProgressPhase] = []


def report_compilation() -> None:
    """Notify the active phases of a kernel compilation, so that their time estimates exclude it."""
    for phase in list(_active_phases):
        phase.handle_compilation()


class Progress:
    """The messages and phase timings of one fit or prediction.

    With `verbose="auto"`, output is buffered until the work has taken `QUIET_SECONDS`.
    """

    def __init__(self, verbose: bool | int | str = False) -> None:
        self.notes: list[str] = []
        self.phase_seconds: dict[str, float] = {}
        delay = QUIET_SECONDS if verbose == "auto" else 0.0 if verbose else float("inf")
        self._output_start_time = time.monotonic() + delay
        self._pending_messages: list[str] = []
        self._logged_once: set[str] = set()

    def record_message(self, message: str) -> None:
        """Add `message` to `notes`, and log it."""
        self.notes.append(message)
        self.log_message(message)

    def emit_warning(self, message: str) -> None:
        """Add `message` to `notes`, and emit it as a `DataWarning` whatever the verbosity."""
        self.notes.append(message)
        warnings.warn(message, DataWarning, stacklevel=2)

    def log_message(self, message: str) -> None:
        """Write `message` to standard error, or buffer it during the quiet period."""
        self._pending_messages.append(message)
        self.flush_messages()

    def log_message_once(self, message: str) -> None:
        """Log `message` unless it has been logged before."""
        self._pending_messages += [] if message in self._logged_once else [message]
        self._logged_once.add(message)
        self.flush_messages()

    def flush_messages(self) -> bool:
        """Write the buffered messages if the quiet period has ended, and return whether it has."""
        if time.monotonic() < self._output_start_time:
            return False
        while self._pending_messages:
            tqdm.write(self._pending_messages.pop(0), file=sys.stderr)
        return True

    @contextmanager
    def track_phase(self, name: str, total: int, unit: str, initial: int = 0) -> Iterator[ProgressPhase]:
        """Time a phase of `total` steps under the key `name`, which `timings_` keeps."""
        start_time, phase = time.perf_counter(), ProgressPhase(self, PHASE_TITLES.get(name, name), total, unit, initial)
        _active_phases.append(phase)
        try:
            yield phase
        finally:
            _active_phases.remove(phase)
            self.phase_seconds[name] = self.phase_seconds.get(name, 0) + time.perf_counter() - start_time
            phase.close()


class ProgressPhase:
    """The progress bar, or the periodic log lines, of one phase."""

    def __init__(self, progress: Progress, title: str, total: int, unit: str, initial: int) -> None:
        self._progress, self._title, self._total, self._unit = progress, title, total, unit
        self._completed, self._detail = initial, ""
        self._start_time = self._last_line_time = time.monotonic()
        self._samples: list[tuple[int, float]] = []  # (completed steps, time), since the last compilation
        self._draws_bar = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar: tqdm | None = None
        self.advance_steps(0)

    def advance_steps(self, steps: int = 1, detail: str = "") -> None:
        """Count `steps` more completed steps. `detail` is displayed after the counts."""
        self._completed += steps
        self._detail = detail or self._detail
        if steps:
            self._samples.append((self._completed, time.monotonic()))
        if not self._progress.flush_messages():
            return
        if self._draws_bar:
            if self._bar is None:
                bar_format = "{l_bar}{bar}| " + self._format_counts()
                self._bar = tqdm(desc=self._title, total=self._total, initial=self._completed, bar_format=bar_format)
            self._bar.bar_format = "{l_bar}{bar}| " + self._format_counts()
            self._bar.set_postfix_str(self._detail, refresh=False)
            self._bar.update(self._completed - self._bar.n)
        elif time.monotonic() - self._last_line_time > SECONDS_BETWEEN_LINES:
            self._write_line()

    def handle_compilation(self) -> None:
        """Announce a compilation, and restart the measurement of the rate."""
        self._samples = []
        self._progress.log_message_once(_COMPILATION_MESSAGE)

    def close(self) -> None:
        """Display the final state."""
        if self._bar is not None:
            self._bar.close()
        elif not self._draws_bar and self._completed == self._total and self._progress.flush_messages():
            self._write_line()

    def _estimate_remaining_seconds(self) -> float | None:
        """Extrapolate from the later half of the steps: the first include compilation, on workers too."""
        if self._completed >= self._total:
            return 0.0
        if len(samples := self._samples) < 2:
            return None
        completed, end_time = samples[-1]
        index = bisect.bisect_left(samples, ((samples[0][0] + completed) // 2,), hi=len(samples) - 2)
        return (end_time - samples[index][1]) / (completed - samples[index][0]) * (self._total - completed)

    def _format_counts(self) -> str:
        """Return the text after the bar, with tqdm's `{postfix}` field for the detail."""
        counts = map(tqdm.format_sizeof if self._unit == "rows" else str, (self._completed, self._total))
        elapsed, seconds = tqdm.format_interval(time.monotonic() - self._start_time), self._estimate_remaining_seconds()
        remaining = "?" if seconds is None else tqdm.format_interval(seconds)
        return f"{'/'.join(counts)} {self._unit}{{postfix}} [{elapsed} elapsed, {remaining} remaining]"

    def _write_line(self) -> None:
        self._last_line_time = time.monotonic()
        counts = self._format_counts().format(postfix=f", {self._detail}" if self._detail else "")
        self._progress.log_message(f"{self._title}: {counts}")
