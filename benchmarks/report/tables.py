"""Markdown tables."""

from collections.abc import Iterable

from benchmarks.report.devices import CaseRows, Device, facts, shown_ratio
from benchmarks.report.targets import MIB, TARGETS
from benchmarks.support import names

KINDS = {"cpu": "CPU, float32", "cuda": "GPU, 16 bits"}
# In the page's order. Whole jobs come first, since they are what a user waits for.
TITLES = {
    names.END_TO_END: "End to end",
    names.MATMUL_BOUND: "A job beside its multiplications",
    names.LM_EVAL: "lm-eval",
    names.CHOICES: "Choices",
    names.FEW_SHOT: "Few-shot items on a new `Scorer`",
    names.START: "Start-up",
    names.GGUF: "Whole command on Q4_0 weights",
    names.LARGE_MODEL: "Whole command on a large Q4_K_M file",
    names.STREAMING: "Whole command, streamed or not",
    names.STREAMED_MEMORY: "Streamed within 1,200 MiB",
    names.ONE_MORE: "One more model",
    names.LEADERBOARD: "Six models, with loading",
    names.KL_BREAKDOWNS: "A comparison by position",
    names.KL_COMMAND: "Whole command for one model's KL",
    names.REFERENCE_SCALING: "Scaling, against a reference",
    names.SCALING: "Scaling",
    names.HOST_SUITE: "The host alone",
    names.SAVING: "The host alone, with a run folder",
    names.CORPORA: "Scoring a large corpus with a tiny model",
    names.DIVIDING: "One job among many",
    names.MERGING: "`ppl merge`",
    names.TOKEN_FILES: "Reading a token shard, with the memory that this adds",
    names.FILTER: "Filtering a large corpus",
    names.READING: "Reading, with no forward pass",
    names.CHATS: "Tokenizing chats, with no forward pass",
    names.OP: "One head",
    names.DIVERGENCE_SUITE: "Two heads",
}
OP_SUITES = (names.OP, names.DIVERGENCE_SUITE)
# The facts that a cell shows, if its row has them.
SHOWN_FACTS = {
    "kl": "KL {kl:.4f}",
    "read_shares": "reads {read_shares:.2f} and tokenizes {tokenized_shares:.2f} times its share",
    "stored_mib": "{stored_mib:,.0f} MiB stored",
    "resident_mib": "{resident_mib:,.0f} MiB resident",
    "first_positions": "{positions:,} positions ({first_positions:,} at first) for {distinct_tokens:,} distinct",
    "unchecked_positions": "{unchecked_positions:,} positions for {distinct_tokens:,} distinct",
    "tokenized_bytes": "{tokenized_bytes:,} bytes tokenized for {distinct_bytes:,} distinct, of {input_bytes:,}",
    "share_before_first_pass": "first pass after {share_before_first_pass:.0%} of the time",
    "launching_seconds": "{launching_seconds:.2f} s on the launching thread",
}


def targets_tables(devices: list[Device]) -> str:
    """A table for each kind of device, with a column for each device."""
    tables = []
    for kind, title in KINDS.items():
        if own := [device for device in devices if device.kind == kind]:
            targets = sorted(TARGETS[kind], key=lambda each: _place(each.suite))
            lines = [[each.what, str(each), *map(each.verdict, own)] for each in targets]
            tables.append(_table([title, "Target", *(device.name for device in own)], lines))
    return "\n\n".join(tables)


def whole_job_tables(device: Device) -> list[str]:
    """A line for each case, and a column for each contender. A suite with no title stands under its own name."""
    tables = []
    for suite in sorted({row.entry.suite for row in device.rows}.difference(OP_SUITES), key=_place):
        cases = device.cases(suite)
        columns = _contenders(cases)
        lines = [[name, *(_cell(case, each) for each in columns)] for name, case in cases.items()]
        tables.append(_table([TITLES.get(suite, suite), *columns], lines))
    return tables


def op_tables(device: Device) -> list[str]:
    """For each N, a line for each contender and a column for each head."""
    tables = []
    for suite in OP_SUITES:
        by_rows: dict[int, dict[str, CaseRows]] = {}
        for case in device.cases(suite).values():
            by_rows.setdefault(facts(case)["rows"], {})[facts(case)["model"]] = case
        for rows, cases in sorted(by_rows.items()):
            lines = [[name, *(_cell(each, name) for each in cases.values())] for name in _contenders(cases)]
            tables.append(_table([f"{TITLES[suite]}, N={rows}", *cases], lines))
    return tables


def machines_table(devices: list[Device]) -> str:
    return _table(["Device", "Measured"], [[device.name, _conditions(device)] for device in devices])


def _place(suite: str) -> tuple[int, str]:
    return [*TITLES, suite].index(suite), suite


def _conditions(device: Device) -> str:
    machines = [row.machine for row in device.rows]
    versions = _distinct(f"{name} {version}" for each in machines for name, version in each.versions.items())
    threads = f"{_distinct(str(each.threads) for each in machines)} threads; " if device.kind == "cpu" else ""
    tiles = f"{found} tiles; " if (found := _distinct(each.tiles for each in machines if each.tiles)) else ""
    return f"{_distinct(each.date[:10] for each in machines)}; {threads}{tiles}{versions}"


def _contenders(cases: dict[str, CaseRows]) -> list[str]:
    return list(dict.fromkeys(name for case in cases.values() for name in case))


def _cell(case: CaseRows, name: str) -> str:
    if name not in case:
        return "not run"
    row = case[name]
    if row.status != "ok":
        return f"{row.status}: {row.note}" if row.status == "missing" else row.status
    entry, seconds, rounds = row.entry, row.stats["median"], row.stats["rounds"]
    spread = f"{row.stats['iqr'] / seconds:.0%}" if rounds > 1 else "timed once"
    if entry.suite in OP_SUITES:
        time, ratio = f"{_digits(1000 * seconds)} ms", shown_ratio(case, name, *names.MATMULS)
    else:
        time, ratio = f"{_digits(seconds)} s", entry.yardstick and shown_ratio(case, entry.yardstick, name)
    mib = row.peak_extra_bytes / MIB
    costs = [
        entry.flops and f"{_digits(entry.flops / seconds / 1e12)} TFLOP/s",
        entry.tokens and f"{entry.tokens / seconds:,.0f} tokens/s",
        # A command's memory is another process's, and reads as none.
        mib and f"{mib:,.{0 if mib >= 100 else 1}f} MiB",
    ]
    lines = [
        f"{time} ({spread})" + (f", **{ratio:.2f}×**" if ratio else ""),
        ", ".join(filter(None, costs)),
        *(words.format(**entry.facts) for fact, words in SHOWN_FACTS.items() if fact in entry.facts),
        row.first_seconds and f"first call {row.first_seconds - seconds:+.2f} s",
        row.late_rounds and f"**host late** in {row.late_rounds} of {rounds}",
    ]
    return "<br>".join(filter(None, lines))


def _digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _distinct(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def _table(header: list[str], lines: list[list[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
