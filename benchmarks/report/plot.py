"""The op's time and memory beside its peers', with a row of two panels for each device."""

import itertools
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report.devices import CaseRows, Device, facts, shown_ratio
from benchmarks.report.targets import LOWER_BOUNDS, extra_mib
from benchmarks.support import names

PREFERRED_ROWS = 8192
# Okabe and Ito's colours, which colour-blind readers can tell apart, and grey.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#F0E442", "#000000", "#999999"]


def draw_plot(devices: list[Device], path: Path) -> bool:
    """Return whether there was anything to draw."""
    panels = [(device, cases) for device in devices if (cases := _headline_cases(device))]
    if not panels:
        return False
    measured = (name for _, cases in panels for case in cases for name, row in case.items() if row.stats)
    peers = [
        name for name in dict.fromkeys(measured) if name not in {*LOWER_BOUNDS, names.STATS, names.VARIANCE}
    ]
    colours = dict(zip(peers, itertools.cycle(COLOURS)))
    figure = Figure(figsize=(11, 0.5 + 3.2 * len(panels)), layout="constrained")
    for (device, cases), (left, right) in zip(
        panels, figure.subplots(len(panels), 2, squeeze=False), strict=True
    ):
        _bars(left, cases, colours, lambda case, name: shown_ratio(case, name, *names.MATMULS), "{:.2f}")
        left.axhline(1, color="grey", linewidth=0.8, linestyle="--", zorder=0)
        left.set(ylabel="time over the fastest matmul", title=f"{device.name}, N={facts(cases[0])['rows']}")
        right.set_yscale("symlog", linthresh=1)
        _bars(right, cases, colours, extra_mib, "{:.0f}")
        right.set(ylabel="peak extra memory, MiB (log scale)", title="Lower is better")
        right.yaxis.set_major_formatter("{x:,.0f}")
    handles = {bars.get_label(): bars for axes in figure.axes for bars in axes.containers}
    figure.legend(
        handles.values(),
        handles.keys(),
        loc="outside lower center",
        ncols=min(5, len(handles)),
        frameon=False,
    )
    figure.savefig(path, dpi=110, metadata={"Software": None})
    return True


def _headline_cases(device: Device) -> list[CaseRows]:
    cases = [
        case for case in device.cases(names.OP).values() if shown_ratio(case, names.LOGPROBS, *names.MATMULS)
    ]
    rows = min(
        (facts(case)["rows"] for case in cases), key=lambda rows: abs(rows - PREFERRED_ROWS), default=None
    )
    return [case for case in cases if facts(case)["rows"] == rows]


def _bars(
    axes: Axes,
    cases: list[CaseRows],
    colours: dict[str, str],
    height: Callable[[CaseRows, str], float | None],
    label: str,
) -> None:
    heights = {
        name: {
            index: found for index, case in enumerate(cases) if name in case and (found := height(case, name))
        }
        for name in colours
    }
    heights = {name: own for name, own in heights.items() if own}
    width = 0.84 / max(1, len(heights))
    crowded = len(cases) * len(heights) > 15
    for place, (name, own) in enumerate(heights.items()):
        offset = (place + 0.5) * width - 0.42
        bars = axes.bar(
            [index + offset for index in own], own.values(), width, color=colours[name], label=name
        )
        axes.bar_label(bars, fmt=label, fontsize=7 if crowded else 8, rotation=90 * crowded, padding=2)
    axes.set_xticks(range(len(cases)), [facts(case)["model"] for case in cases], fontsize=9)
    axes.margins(y=0.18)
    axes.spines[["top", "right"]].set_visible(False)
