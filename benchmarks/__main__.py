import importlib
from pathlib import Path

import click
import platformdirs

from benchmarks.harness import TARGET_RESULTS
from benchmarks.shapes import SHAPES

NAMES = sorted(
    {path.stem for path in Path(__file__).parent.glob("[a-z]*.py")} - {"harness", "plot", "datasets", "shapes"}
)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--shape", "shapes", multiple=True, type=click.Choice(list(SHAPES)), help="For in_process, on_cluster.")
@click.option("--repeats", default=3, show_default=True)
@click.option("--data", type=Path, default=platformdirs.user_cache_path("dask-ensembles-benchmarks"), help="Kept here.")
def main(names: tuple[str, ...], shapes: tuple[str, ...], repeats: int, data: Path) -> None:
    """Run the named benchmarks, or all of them. Run nothing else meanwhile."""
    for name in names or NAMES:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{module.__doc__}")
        module.run_benchmark(data, repeats)
    print("", "All the targets:", *TARGET_RESULTS, sep="\n")


if __name__ == "__main__":
    main()
