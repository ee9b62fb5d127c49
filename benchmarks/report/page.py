"""Fill the marked parts of docs/performance.md, or write a report on one results folder."""

import re
from collections.abc import Callable
from pathlib import Path

from benchmarks.report.devices import Device, read_devices
from benchmarks.report.plot import draw_plot
from benchmarks.report.tables import machines_table, op_tables, targets_tables, whole_job_tables

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
PAGE = ROOT / "docs" / "performance.md"
REPORT = "report.md"
# The GPU targets are set for this card, so it has a column even with no rows.
TARGET_CARD = "H100"


def update_page(results: Path, page: Path) -> None:
    """`results` has a folder for each run."""
    devices = read_devices(sorted(results.glob("*/")))
    figures = _figures(devices, page.with_suffix(".png"))
    if not any(device.kind == "cpu" for device in devices):
        devices = [Device("CPU", "cpu"), *devices]
    if not any(TARGET_CARD in device.name for device in devices):
        devices = [*devices, Device(TARGET_CARD, "cuda")]
    page.write_text(_fill(_fill(page.read_text(), "targets", targets_tables(devices)), "figures", figures))


def write_report(folder: Path) -> str:
    """Return the targets' table."""
    devices, report = read_devices([folder]), folder / REPORT
    targets = targets_tables(devices) or "No benchmark has given a row."
    figures = _figures(devices, report.with_suffix(".png"))
    report.write_text(f"# Benchmarks\n\n## Targets\n\n{targets}\n\n## Figures\n\n{figures}\n")
    return targets


def _figures(devices: list[Device], plot: Path) -> str:
    picture = [f"![Time and memory of token_logprobs and its peers]({plot.name})"] * draw_plot(devices, plot)
    sections = {
        "Whole jobs": _by_device(devices, whole_job_tables),
        "The op": picture + _by_device(devices, op_tables),
        "Machines": [machines_table(devices)] if devices else [],
    }
    # Other pages link to these headings, so an empty section keeps its own.
    return "\n\n".join(
        "\n\n".join([f"### {title}", *(parts or ["Not measured."])]) for title, parts in sections.items()
    )


def _by_device(devices: list[Device], tables_of: Callable[[Device], list[str]]) -> list[str]:
    return [
        part for each in devices if (tables := tables_of(each)) for part in (f"#### {each.name}", *tables)
    ]


def _fill(text: str, name: str, content: str) -> str:
    start, end = f"<!-- generated: {name} -->", "<!-- end -->"
    filled, count = re.subn(
        f"{start}.*?{end}", lambda _: f"{start}\n\n{content}\n\n{end}", text, flags=re.DOTALL
    )
    if count != 1:
        raise SystemExit(f"The page needs one part between {start} and {end}.")
    return filled
