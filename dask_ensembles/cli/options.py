"""Options that several commands share, and parsers for their values."""

import csv
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

if TYPE_CHECKING:
    from dask_ensembles.dataset.dataset import DataInput

_FILTER_PATTERNS = [
    re.compile(r"(?P<column>.+?)\s*(?P<operator>==|!=|<=|>=|=|<|>)\s*(?P<value>.+)"),
    re.compile(r"(?P<column>.+?)\s+(?P<operator>not in|in|is not|is)\s+(?P<value>.+)", re.IGNORECASE),
]
_INVALID_VALUE = re.compile(r"^[<>=]|\s(and|or|&&?|\|\|?)\s|^(null|none)$", re.IGNORECASE)
_QUOTED = re.compile(r"""(?<!\w)('[^']*'|"[^"]*")""")
type Decorator = Callable[[Callable[..., object]], Callable[..., object]]
type FilterCondition = tuple[str, str, str | list[str] | None]  # column, operator, value


class StrictCommand(click.Command):
    """A command that rejects a repeated single-valued option, of which click would keep only the last value."""

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(context).parse_args(list(arguments))
        remaining = super().parse_args(context, arguments)
        options = [p for p in parameters if isinstance(p, click.Option) and not (p.multiple or p.is_flag)]
        if not context.resilient_parsing:
            reject_duplicates(option.opts[0] for option in options)
        return remaining


def reject_duplicates(names: Iterable[str]) -> None:
    """Raise a usage error for the first option name that occurs more than once."""
    for name, count in Counter(names).items():
        if count > 1:
            raise click.UsageError(f"{name} takes one value, but was given {count} times")


def list_provided_options(parameter_names: Collection[str]) -> list[str]:
    """Return the option name of each parameter in `parameter_names` that is on the current command line."""
    context = click.get_current_context()
    return [
        parameter.opts[0]
        for parameter in context.command.params
        if parameter.name in parameter_names
        and context.get_parameter_source(parameter.name) is click.core.ParameterSource.COMMANDLINE
    ]


def _strip_quotes(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def parse_filter(text: str) -> FilterCondition:
    """Parse 'COLUMN OP VALUE'. Values remain strings, which `RowFilter` casts to the column's type."""
    masked = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), text)
    if not (match := next(filter(None, (pattern.fullmatch(masked) for pattern in _FILTER_PATTERNS)), None)):
        raise click.BadParameter(f"{text!r} is not COLUMN OP VALUE, as in 'year < 2026' or 'state in NY,NJ'")
    column, operator = _strip_quotes(text[: match.end("column")]), match["operator"].lower()
    value = text[match.start("value") :]
    if not operator.startswith("is") and _INVALID_VALUE.search(masked[match.start("value") :]):
        raise click.BadParameter(
            f"{text!r} is not one condition. Repeat --filter for each, write 'is null' for nulls, or quote the value"
        )
    if operator.startswith("is"):
        if value.strip().lower() not in ("null", "none"):
            raise click.BadParameter(f"{text!r}: only null can follow '{operator}'")
        return column, operator, None
    if operator.endswith("in"):
        [members] = csv.reader([value.strip().strip("[]()")], skipinitialspace=True)
        return column, operator, [_strip_quotes(member) for member in members]
    return column, operator, _strip_quotes(value)


def _parse_filters(
    context: click.Context, parameter: click.Parameter, texts: Sequence[str]
) -> list[FilterCondition] | None:
    return [parse_filter(text) for text in texts] or None


def _parse_key_values(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, object]:
    from dask.config import interpret_value

    if not all("=" in text for text in texts):
        raise click.BadParameter("expected NAME=VALUE")  # without the text, which may be a secret
    pairs = [text.split("=", 1) for text in texts]
    reject_duplicates(f"{parameter.opts[0]} {name.strip()}" for name, _ in pairs)
    return {name.strip(): interpret_value(value) for name, value in pairs}


def _parse_size(text: str) -> int:
    from dask.utils import parse_bytes

    return parse_bytes(text)


def _parse_workers(text: str) -> int | tuple[int, int]:
    if text.isdecimal():
        return int(text)
    minimum, _, maximum = text.partition(":")
    if not (minimum.isdecimal() and maximum.isdecimal() and int(maximum) >= max(int(minimum), 1)):
        raise ValueError(f"{text!r} must be a non-negative integer or MIN:MAX, as in 2:16")
    return int(minimum), int(maximum)


def make_filter_option(*names: str, help: str) -> Decorator:
    """Declare a repeatable option whose value is a list of filter conditions, or None."""
    return click.option(*names, multiple=True, callback=_parse_filters, metavar="'COLUMN OP VALUE'", help=help)


def make_key_value_option(*names: str, help: str) -> Decorator:
    """Declare a repeatable NAME=VALUE option whose value is a dict."""
    return click.option(*names, multiple=True, callback=_parse_key_values, metavar="NAME=VALUE", help=help)


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that adds `options` in the order listed."""

    def apply_options(command: Callable[..., object]) -> Callable[..., object]:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


filter_option = make_filter_option("--filter", "filters", help="Use only the rows that match. May be repeated.")
storage_option = make_key_value_option(
    "--storage-option", "storage_options", help="An fsspec option for URLs, such as credentials. May be repeated."
)
data_options = combine_options(click.argument("data", nargs=-1, required=True), filter_option, storage_option)
cluster_options = combine_options(
    click.option("--scheduler", metavar="ADDRESS", help="Connect to the Dask scheduler at this address."),
    click.option("--scheduler-file", type=click.Path(exists=True, dir_okay=False), help="A Dask scheduler file."),
    click.option(
        "--cluster",
        "batch_system",
        type=click.Choice(["slurm", "pbs", "sge", "lsf"]),
        help="Submit the workers as batch jobs, configured by jobqueue.yaml.",
    ),
    click.option(
        "--workers",
        type=_parse_workers,
        metavar="N|MIN:MAX",
        help="The number of local worker processes (0 for no cluster) or of batch jobs; MIN:MAX scales the jobs.",
    ),
    click.option("--memory-limit", type=_parse_size, metavar="SIZE", help="Memory per new worker, such as 4GB."),
    click.option("--quiet", is_flag=True, help="Hide progress messages."),
)
column_options = combine_options(
    click.option("--features", "--feature", multiple=True, metavar="COLUMN", help="A column to use. May be repeated."),
    click.option("--drop", multiple=True, metavar="COLUMN", help="A column to exclude. May be repeated."),
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
trust_option = click.option(
    "--trust",
    multiple=True,
    metavar="TYPE",
    help="Allow loading members that contain this Python type. May be repeated.",
)
weight_option = click.option("--sample-weight", metavar="COLUMN", help="The column of sample weights.")


def _parse_offset(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return text


offset_options = combine_options(
    click.option(
        "--exposure", type=_parse_offset, metavar="COLUMN|NUMBER", help="Exposure for a log link; 1 gives rates."
    ),
    click.option(
        "--base-margin", type=_parse_offset, metavar="COLUMN|NUMBER", help="Initial raw scores, to which the trees add."
    ),
)


class SavedModel(NamedTuple):
    """The MODEL argument and the values of --trust."""

    path: str
    trusted: Sequence[str]

    def load_estimator(self, storage_options: dict[str, object]) -> tuple[Any, DataInput]:
        """Return the estimator, of any class, and a `DataInput` that resolves paths with `storage_options`."""
        from dask_ensembles.dataset.dataset import DataInput
        from dask_ensembles.estimators.loading import load

        resolver = DataInput([self.path], storage_options=storage_options)
        return load(self.path, storage_options=resolver.get_storage_options(self.path), trusted=self.trusted), resolver


def add_model_argument(command: Callable[..., object]) -> Callable[..., object]:
    """Add the MODEL argument and --trust to `command`, which receives both as one `SavedModel`."""

    @click.argument("model")
    @trust_option
    @functools.wraps(command)
    def call_with_model(model: str, trust: Sequence[str], **kwargs: object) -> object:
        return command(model=SavedModel(model, trust), **kwargs)

    return call_with_model
