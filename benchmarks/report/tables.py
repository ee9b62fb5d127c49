"""Markdown tables."""

from collections.abc import Callable, Iterable

from benchmarks.report.devices import CaseRows, Device, facts
from benchmarks.report.targets import MIB, TARGETS, positions_over_distinct
from benchmarks.support import names
from benchmarks.support.rows import Figures, Row

KINDS = {"cpu": "CPU, float32", "cuda": "GPU, 16 bits"}
# Whole jobs come first, since they are what a user waits for.
SUITES = [
    names.END_TO_END,
    names.LM_EVAL,
    names.CHOICES,
    names.START,
    names.GGUF,
    names.ONE_MORE,
    names.LEADERBOARD,
    names.KL_COMMAND,
    names.REFERENCE_SCALING,
    names.SCALING,
    names.OP,
    names.DIVERGENCE_SUITE,
]
_TIMED_WHOLE = (names.START, names.GGUF, names.LEADERBOARD, names.KL_COMMAND)
# Facts that a row may have measured besides its time, and how a cell gives them.
_MEASURED = {"kl": "KL {:.4f}", "stored_mib": "{:,.0f} MiB stored", "resident_mib": "{:,.0f} MiB resident"}


def targets_tables(devices: list[Device]) -> str:
    """A table for each kind of device, with a column for each device."""
    tables = []
    for kind, title in KINDS.items():
        if own := [device for device in devices if device.kind == kind]:
            targets = sorted(TARGETS[kind], key=lambda each: SUITES.index(each.suite))
            lines = [[each.what, str(each), *map(each.verdict, own)] for each in targets]
            tables.append(_table([title, "Target", *(device.name for device in own)], lines))
    return "\n\n".join(tables)


def whole_job_tables(device: Device) -> list[str]:
    suites = [
        (names.END_TO_END, "End to end", _job),
        (names.LM_EVAL, "lm-eval", _job),
        (names.CHOICES, "Choices", _job),
        (names.START, "Start-up", _command),
        (names.GGUF, "Whole command, with start-up and loading", _command),
        (names.ONE_MORE, "One more model", _job),
        (names.LEADERBOARD, "Six models, with loading", _command),
        (names.KL_COMMAND, "Whole command for one model's KL", _command),
    ]
    return [_by_case(title, cases, cell) for suite, title, cell in suites if (cases := device.cases(suite))]


def op_tables(device: Device) -> list[str]:
    tables = []
    for suite, title in (names.OP, "One head"), (names.DIVERGENCE_SUITE, "Two heads"):
        by_rows: dict[int, dict[str, CaseRows]] = {}
        for case in device.cases(suite).values():
            by_rows.setdefault(facts(case)["rows"], {})[facts(case)["model"]] = case
        tables += [_by_contender(f"{title}, N={rows}", cases) for rows, cases in sorted(by_rows.items())]
    return tables


def machines_table(devices: list[Device]) -> str:
    return _table(["Device", "Measured"], [[device.name, _conditions(device)] for device in devices])


def describe_row(row: Row) -> str:
    """A table's cell, on one line and as plain text."""
    describe = _command if row.entry.suite in _TIMED_WHOLE else _job if row.entry.tokens else _call
    return _cell(row, describe).replace("<br>", ", ").replace("**", "")


def _conditions(device: Device) -> str:
    machines = [row.machine for row in device.rows]
    versions = _distinct(f"{name} {version}" for each in machines for name, version in each.versions.items())
    threads = f"{_distinct(str(each.threads) for each in machines)} threads; " if device.kind == "cpu" else ""
    tiles = f"{found} tiles; " if (found := _distinct(each.tiles for each in machines if each.tiles)) else ""
    return f"{_distinct(each.date[:10] for each in machines)}; {threads}{tiles}{versions}"


def _by_contender(title: str, cases: dict[str, CaseRows]) -> str:
    lines = [
        [name, *(_cell(case.get(name), _call) for case in cases.values())] for name in _contenders(cases)
    ]
    return _table([title, *cases], lines)


def _by_case(title: str, cases: dict[str, CaseRows], describe: Callable[[Figures], str]) -> str:
    contenders = _contenders(cases)
    lines = [
        [name, *(_cell(case.get(each), describe) for each in contenders)] for name, case in cases.items()
    ]
    return _table([title, *contenders], lines)


def _contenders(cases: dict[str, CaseRows]) -> list[str]:
    return list(dict.fromkeys(name for case in cases.values() for name in case))


def _cell(row: Row | None, describe: Callable[[Figures], str]) -> str:
    if row is None:
        return "not run"
    if row.figures:
        share = positions_over_distinct({"": row}, "")
        own = row.entry.facts
        measured = "".join(
            f"<br>{words.format(own[name])}" for name, words in _MEASURED.items() if name in own
        )
        return (
            describe(row.figures)
            + measured
            + (f"<br>reads {share:.2f}× the distinct tokens" if share else "")
        )
    return f"{row.status}: {row.note}" if row.status == "missing" else row.status


def _call(figures: Figures) -> str:
    ratio = f", **{figures.ratio:.2f}×**" if figures.ratio else ""
    rate = f"{_digits(figures.tflops)} TFLOP/s, " if figures.tflops else ""
    late = f"<br>**host late** in {figures.late_rounds} of {figures.rounds}" if figures.late_rounds else ""
    return f"{_digits(1000 * figures.seconds)} ms{_spread(figures)}{ratio}<br>{rate}{_memory(figures)}{late}"


def _job(figures: Figures) -> str:
    speed = f"**{1 / figures.ratio:.2f}×**, " if figures.ratio else ""
    first = figures.first_seconds
    delay = f"<br>first call {first - figures.seconds:+.2f} s" if first else ""
    return f"{figures.tokens_per_second:,.0f} tokens/s{_spread(figures)}<br>{speed}{_memory(figures)}{delay}"


def _command(figures: Figures) -> str:
    """Without the memory, which is another process's."""
    speed = f"<br>**{1 / figures.ratio:.2f}×**" if figures.ratio else ""
    return f"{_digits(figures.seconds)} s{_spread(figures)}{speed}"


def _spread(figures: Figures) -> str:
    return f" ({figures.spread:.0%})" if figures.rounds > 1 else ""


def _memory(figures: Figures) -> str:
    return f"{figures.peak_extra_bytes / MIB:,.{0 if figures.peak_extra_bytes >= 100 * MIB else 1}f} MiB"


def _digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _distinct(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def _table(header: list[str], lines: list[list[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
