"""Tune tiles, test and benchmark on this machine's GPU. It needs no installation and no network.

python -m benchmarks FOLDER [--from EARLIER]

It stops on time. A later call goes on from what FOLDER holds, or from an EARLIER call's folder.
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
from benchmarks.support.schedule import Schedule
from benchmarks.support.steps import ROOT, STEPS, TUNING, Setting, Step, default_workers

DEFAULT_MINUTES = 8.0
# For stopping the last step and writing the report.
CLOSING_SECONDS = 20
# Less than this would go on imports alone.
SHORTEST_STEP_SECONDS = 10
MISSING_PEERS = (
    'MISSING PEERS: {}.\nTheir rows will say "missing", and the targets will leave them out.\n'
    "Run `make wheels` where there is a network, and bring .wheels along with this checkout."
)
UNTUNED = (
    "UNTUNED TILES: tuning has not passed in this folder.\n"
    "The shipped tiles are used wherever a tuned one is missing. --from takes an earlier call's tiles."
)


def main() -> int:
    began = time.monotonic()
    arguments = parse_arguments()
    # As an exception, so that the running step is stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="fused-ppl-wheels-") as scratch:
        carried = wheels.unpack(arguments.wheels, Path(scratch))
        sys.path.insert(0, scratch)
        warnings = []
        if missing := wheels.missing_peers():
            warnings.append(shout(MISSING_PEERS.format(", ".join(missing))))
        print(f"From wheels: {', '.join(carried) or 'nothing'}", flush=True)
        schedule = prepare(arguments, Path(scratch))
        folder, machine = schedule.setting.folder, schedule.record.machine
        print(f"{machine['device']}, {machine['versions']}", flush=True)
        deadline = began + 60 * arguments.minutes - CLOSING_SECONDS
        for step in filter(schedule.is_due, schedule.steps):
            is_tuned = schedule.status(TUNING) == "passed" and (folder / record.TILES).exists()
            if step.name != TUNING and not is_tuned and UNTUNED not in warnings and has_time(deadline):
                warnings.append(shout(UNTUNED))
            run_step(step, schedule, deadline)
        print_report(folder)
    if arguments.rehearse:
        print("This was a rehearsal: figures at these sizes mean nothing.")
    # Again, for whoever sees only the end of the output.
    for warning in warnings:
        shout(warning)
    print(f"{time.monotonic() - began:.0f} s in all. The results and {record.LOG} are in {folder}")
    return conclude(schedule)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [step.name for step in STEPS]
    parser.add_argument("folder", type=Path, help="gets each result as soon as it is measured")
    parser.add_argument(
        "--from", dest="earlier", type=Path, metavar="EARLIER", help="an earlier call's folder, to go on from"
    )
    parser.add_argument("--minutes", type=float, default=DEFAULT_MINUTES, help="for this call (default: 8)")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=names,
        default=[],
        metavar="STEP",
        help=f"run even if finished: {', '.join(names)}",
    )
    parser.add_argument(
        "--workers", type=int, help="processes that share the GPU in the steps that time nothing"
    )
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels", help="what `make wheels` filled")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at tiny sizes")
    arguments = parser.parse_args()
    if (
        arguments.rehearse
        and arguments.only
        and all(step.large for step in STEPS if step.name in arguments.only)
    ):
        parser.error("a rehearsal has no case that large")
    return arguments


def prepare(arguments: argparse.Namespace, scratch: Path) -> Schedule:
    # Late, so that --help is quick and a rehearsal has hidden the GPU.
    from benchmarks.support.machine import default_device, describe_machine

    device, folder = default_device(), arguments.folder.resolve()
    if device.type != "cuda" and not arguments.rehearse:
        sys.exit("PyTorch sees no GPU. Add --rehearse to try this command on the CPU, at tiny sizes.")
    setting = Setting(folder, scratch, arguments.workers or default_workers(device), arguments.rehearse)
    earlier = arguments.earlier and arguments.earlier.resolve()
    begun = record.Record.begin(folder, describe_machine(device), earlier)
    steps = choose_steps(arguments.only, arguments.minutes, arguments.rehearse)
    return Schedule(steps, begun, setting, set(arguments.only))


def choose_steps(only: list[str], minutes: float, rehearsal: bool) -> list[Step]:
    """Limits grow with a longer call, for a slower machine. A shorter call cuts a step short by its own end."""
    chosen = [step for step in STEPS if step.name in (only or [step.name]) and not (rehearsal and step.large)]
    return [replace(step, seconds=step.seconds * max(1, minutes / DEFAULT_MINUTES)) for step in chosen]


def has_time(deadline: float) -> bool:
    return deadline - time.monotonic() >= SHORTEST_STEP_SECONDS


def run_step(step: Step, schedule: Schedule, deadline: float) -> None:
    if not has_time(deadline):
        schedule.record.add(record.Outcome(step.name, "not started", 0, "no time was left"))
        return
    began = time.monotonic()
    setting = replace(schedule.setting, resuming=schedule.status(step.name) == "out of time")
    schedule.start(step)
    # A warm-up is lost with its call, so it must leave time for the steps that it prepares.
    seconds = min(step.seconds, (deadline - began) / (2 if step.prepares else 1))
    log = setting.folder / record.LOG
    code, output = run_within(seconds, step.command(setting), step.environment(setting), ROOT, log)
    status: record.StepStatus = "out of time" if code is None else "failed" if code else "passed"
    lines = output.strip().splitlines() or [""]
    taken = round(time.monotonic() - began)
    outcome = record.Outcome(step.name, status, taken, lines[-1].strip("= "), setting.tiles_digest())
    schedule.finish(outcome)
    if status != "passed":
        print(*(f"    {line[:160]}" for line in lines[-7:-1]), sep="\n")
    print(f"{outcome.step}: {outcome.status}, {outcome.seconds} s. {outcome.summary}", flush=True)


def conclude(schedule: Schedule) -> int:
    """Say what is left, and return the exit status. A warm-up that was cut short only made others slower."""
    left = [step.name for step in schedule.steps if not step.prepares and schedule.is_due(step)]
    failed = [step.name for step in schedule.steps if schedule.status(step.name) == "failed"]
    if left:
        print(f"Not finished: {', '.join(left)}. To go on, name this folder again, or give it to --from.")
    if failed:
        print(f"Failed: {', '.join(failed)}. Once mended, run again with --only {' '.join(failed)}.")
    return int(bool(left or failed))


def shout(warning: str) -> str:
    print("!" * 100, warning, "!" * 100, sep="\n", flush=True)
    return warning


def print_report(folder: Path) -> None:
    from benchmarks.report.page import write_report

    print(f"\n{write_report(folder)}\n")


if __name__ == "__main__":
    sys.exit(main())
