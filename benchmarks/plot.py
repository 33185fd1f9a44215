"""Draw the headline ratios from the benchmarks' output: python -m benchmarks.plot OUTPUT.txt docs/speed.png"""

import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

TITLES = {
    "On a cluster": "On a cluster, against xgboost.dask and lightgbm.dask",
    "In process": "In process, against four libraries",
}

output, figure = Path(sys.argv[1]).read_text(), Figure((10, 3.4), layout="constrained")
for axes, (prefix, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
    ratios = {shape: float(ratio) for shape, ratio in re.findall(rf"{prefix}, (.+): times as fast\D+([\d.]+)", output)}
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1f×", padding=2)  # noqa: RUF001
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Times as fast as the fastest rival", xlim=(0, 1.15 * max(ratios.values())))
    axes.set_title(title, fontsize=10)
    axes.invert_yaxis()
figure.savefig(sys.argv[2], dpi=110)
