"""Make the tables and the plot of docs/performance.md from benchmarks/results/."""

import argparse
from pathlib import Path

from benchmarks.report.page import PAGE, RESULTS, update_page

parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
parser.add_argument("--results", type=Path, default=RESULTS, help="holds a folder for each run")
parser.add_argument("--page", type=Path, default=PAGE, help="the plot is written beside it")
arguments = parser.parse_args()
if not arguments.results.is_dir():
    parser.error(f"{arguments.results} is not a folder")
update_page(arguments.results, arguments.page)
