"""Tune tiles, test and benchmark on this machine's GPU. It needs no installation and no network.

python -m benchmarks FOLDER
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.support import record, wheels
from benchmarks.support.limits import run_within
from benchmarks.support.steps import ROOT, STEPS, Setting, Step, default_workers

DEFAULT_MINUTES = 8.0
# For stopping the last step and writing the report.
CLOSING_SECONDS = 20
# Less than this would go on imports alone.
SHORTEST_STEP_SECONDS = 10


def main() -> int:
    began = time.monotonic()
    arguments = parse_arguments()
    # As an exception, so that the running step is stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="fused-ppl-wheels-") as unpacked:
        carried = wheels.unpack(arguments.wheels, Path(unpacked))
        sys.path.insert(0, unpacked)
        setting, run = prepare(arguments, Path(unpacked))
        print(f"{run.machine['device']}, {run.machine['versions']}")
        print(f"From wheels: {', '.join(carried) or 'nothing'}", flush=True)
        steps = share_time(arguments.only, arguments.minutes, arguments.rehearse)
        deadline = began + 60 * arguments.minutes - CLOSING_SECONDS
        for step in steps:
            run.add(run_step(step, setting, min(step.seconds, deadline - time.monotonic())))
        print_report(setting.folder)
        if setting.rehearsal:
            print("This was a rehearsal: figures at these sizes mean nothing.")
    print(f"{time.monotonic() - began:.0f} s in all. The results and {record.LOG} are in {setting.folder}")
    return int(any(outcome.status != "passed" for outcome in run.outcomes[-len(steps) :]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [step.name for step in STEPS]
    parser.add_argument("folder", type=Path, help="gets each result as soon as it is measured")
    parser.add_argument(
        "--minutes", type=float, default=DEFAULT_MINUTES, help="for the whole run (default: 8)"
    )
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="STEP", help=", ".join(names)
    )
    parser.add_argument(
        "--workers", type=int, help="processes that share the GPU in the steps that time nothing"
    )
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels", help="what `make wheels` filled")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at tiny sizes")
    arguments = parser.parse_args()
    if arguments.rehearse and all(step.large for step in STEPS if step.name in arguments.only):
        parser.error("a rehearsal has no case that large")
    return arguments


def prepare(arguments: argparse.Namespace, unpacked: Path) -> tuple[Setting, record.Record]:
    # Late, so that --help is quick and a rehearsal has hidden the GPU.
    from benchmarks.support.machine import default_device, describe_machine

    device, folder = default_device(), arguments.folder.resolve()
    if device.type != "cuda" and not arguments.rehearse:
        sys.exit("PyTorch sees no GPU. Add --rehearse to try this command on the CPU, at tiny sizes.")
    workers = arguments.workers or default_workers(device)
    return Setting(folder, unpacked, workers, arguments.rehearse), record.Record.begin(
        folder, describe_machine(device)
    )


def share_time(names: list[str], minutes: float, rehearsal: bool) -> list[Step]:
    """The chosen steps, with limits that grow with the run's and take over those of the steps left out."""
    chosen = [step for step in STEPS if step.name in names and not (rehearsal and step.large)]
    scale = (
        minutes / DEFAULT_MINUTES * sum(step.seconds for step in STEPS) / sum(step.seconds for step in chosen)
    )
    return [replace(step, seconds=scale * step.seconds) for step in chosen]


def run_step(step: Step, setting: Setting, seconds: float) -> record.Outcome:
    if seconds < SHORTEST_STEP_SECONDS:
        outcome = record.Outcome(
            step.name, "not started", 0, f"no time was left: run it with --only {step.name}"
        )
    else:
        began = time.monotonic()
        command = step.command(setting, seconds)
        code, output = run_within(
            seconds, command, step.environment(setting), ROOT, setting.folder / record.LOG
        )
        status: record.StepStatus = "out of time" if code is None else "failed" if code else "passed"
        lines = output.strip().splitlines() or [""]
        outcome = record.Outcome(step.name, status, round(time.monotonic() - began), lines[-1].strip("= "))
        if status != "passed":
            print(*(f"    {line[:160]}" for line in lines[-7:-1]), sep="\n")
    print(f"{outcome.step}: {outcome.status}, {outcome.seconds} s. {outcome.summary}", flush=True)
    return outcome


def print_report(folder: Path) -> None:
    from benchmarks.report.page import write_report

    print(f"\n{write_report(folder)}\n")


if __name__ == "__main__":
    sys.exit(main())
