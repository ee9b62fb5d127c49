"""Put the winning tiles of a results folder into the shipped table."""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from benchmarks.support import record
from fused_logprobs.gpu.tiles import SHIPPED_TABLE, Kernel, Rule, Table, TorchRule, read_rules, write_rules


def merge_rules(winners: Table, table: Table) -> Table:
    """The winners come first. Of the other rules, what can no longer be reached is dropped."""
    merged = list(winners)
    for rule in table:
        rivals = [each for each in winners if (each.archs, each.bits) == (rule.archs, rule.bits)]
        if isinstance(rule, TorchRule):
            merged += [] if rivals else [rule]
        elif kernels := [kernel for kernel in rule.kernels if not _hidden(rule, kernel, rivals)]:
            merged.append(replace(rule, kernels=kernels))
    return merged


def obstacle(folder: Path, untested: bool) -> str | None:
    if not all((folder / name).exists() for name in (record.RUN, record.TILES)):
        return f"{folder} has no tuned tiles. `python -m benchmarks {folder}` measures them."
    run = record.Record.read(folder)
    if run.machine["kind"] != "cuda":
        return f"{folder} holds a rehearsal, whose times say nothing about a GPU."
    steps = [
        (each.step, each.status)
        for each in run.outcomes
        if each.step in ("tiles", "tests") and each.status != "not started"
    ]
    if not untested and steps[-1:] != [("tests", "passed")]:
        return f"The GPU tests have not passed on these tiles: see {folder / record.LOG}. --untested overrides this."
    return None


def _hidden(rule: Rule, kernel: Kernel, winners: Table) -> bool:
    return any(
        isinstance(winner, Rule)
        and kernel in winner.kernels
        and (winner.max_rows or math.inf) >= (rule.max_rows or math.inf)
        and (winner.max_hidden_size or math.inf) >= (rule.max_hidden_size or math.inf)
        and winner.tile.tma <= rule.tile.tma
        and winner.plain <= rule.plain
        for winner in winners
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning.adopt", description=__doc__)
    parser.add_argument("folder", type=Path, help="what `python -m benchmarks` wrote")
    parser.add_argument("--table", type=Path, default=SHIPPED_TABLE, help="another table to change")
    parser.add_argument("--untested", action="store_true", help="even if the GPU tests did not pass")
    arguments = parser.parse_args(argv)
    if reason := obstacle(arguments.folder, arguments.untested):
        raise SystemExit(reason)
    winners = read_rules(arguments.folder / record.TILES)
    write_rules(arguments.table, merge_rules(winners, read_rules(arguments.table)))
    print(f"{arguments.table} now starts with {len(winners)} measured rules.")


if __name__ == "__main__":
    main()
