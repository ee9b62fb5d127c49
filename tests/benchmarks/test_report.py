"""The tables of docs/performance.md."""

import shutil
from dataclasses import replace

import pytest

from benchmarks.report.page import PAGE, RESULTS, update_page, write_report
from benchmarks.support import names
from benchmarks.support.rows import Entry
from tests.benchmarks.support import op_row, write_rows

DEEP = "time over the bare matmul, N=8192, D ≥ 2048"
LATER = "2030-02-02T03:04:05+00:00"


def line(text, words):
    [found] = [each for each in text.splitlines() if words in each]
    return [cell.strip() for cell in found.strip("|").split("|")]


def report(folder, *rows):
    write_rows(folder, *rows)
    write_report(folder)
    return (folder / "report.md").read_text()


@pytest.fixture
def page(tmp_path):
    return shutil.copy(PAGE, tmp_path / PAGE.name)


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    """The rehearsal's tests draw it."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def test_the_page_shows_the_committed_results(page):
    update_page(RESULTS, page)
    assert page.read_text() == PAGE.read_text(), "run `make performance-page`"


def test_a_target_gives_its_range_and_counts_its_misses(tmp_path):
    times = {4096: 0.0102, 2304: 0.011, 768: 0.012}
    rows = [op_row("bare matmul", 0.01, size=size) for size in times]
    text = report(
        tmp_path, *rows, *(op_row("token_logprobs", each, size=size) for size, each in times.items())
    )
    assert line(text, DEEP)[1:] == ["at most 1.05×", "1.02 to 1.10×, **missed** on 1 of 2"]
    assert line(text, "N=8192, D < 2048")[2] == "1.20×, met on 1 of 1"
    assert line(text, "reading the weight, N=64")[2] == "not measured"


def test_the_fastest_peer_is_the_one_to_beat_and_absent_ones_are_shown(tmp_path):
    text = report(
        tmp_path,
        op_row("bare matmul", 0.001),
        op_row("token_logprobs", 0.010, mib=3),
        op_row("eager PyTorch", None, status="out of memory"),
        op_row("torch.compile", 0.030),
        op_row("Cut Cross-Entropy", 0.008),
        op_row("Liger-Kernel", None, status="missing", note="No module named 'liger_kernel'"),
    )
    assert line(text, "fastest peer")[2] == "0.80×, **missed** on 1 of 1"
    assert line(text, "| token_logprobs |")[1] == "10 ms (3%), **10.00×**<br>3.0 MiB"
    assert line(text, "| eager PyTorch |")[1] == "out of memory"
    assert line(text, "| Liger-Kernel |")[1] == "missing: No module named 'liger_kernel'"


@pytest.mark.parametrize(("suite", "own"), [("op", "token_logprobs"), ("divergence", "token_divergence")])
@pytest.mark.parametrize("fastest", names.MATMULS)
def test_the_op_is_held_against_the_fastest_matmul(tmp_path, suite, own, fastest):
    times = dict.fromkeys(names.MATMULS, 0.020) | {fastest: 0.010, own: 0.013}
    text = report(tmp_path, *(op_row(*each, suite=suite, kind="cpu") for each in times.items()))
    assert line(text, f"`{own}`: time over the fastest")[2] == "1.30×, **missed** on 1 of 1"
    assert line(text, f"| {own} |")[1].startswith("13 ms (3%), **1.30×**")


def test_the_guides_loop_is_taken_with_its_faster_attention(tmp_path):
    times = {names.GUIDE_LOOP: 5.0, names.GUIDE_LOOP_WITHOUT_CUDNN: 3.0, names.SCORER: 1.0}
    facts = {"model": "Gemma 3", "documents": 1}
    entries = [Entry(names.END_TO_END, "A job", name, facts=facts) for name in times]
    text = report(tmp_path, *(replace(op_row("", times[each.contender]), entry=each) for each in entries))
    assert line(text, "speed over the guide's loop")[2] == "3.00×, **missed** on 1 of 1"


def test_whole_commands_are_given_in_seconds_and_an_absent_llama_cpp_is_named(tmp_path):
    rows = [
        op_row(names.FROM_SAFETENSORS, 10.0, mib=0),
        op_row(names.FROM_GGUF, 13.0, mib=0),
        op_row("llama-perplexity", None, status="missing", note="needs llama.cpp on the PATH"),
    ]
    on_cpu = replace(rows[0].machine, kind="cpu")
    text = report(
        tmp_path,
        *(
            replace(row, entry=Entry(names.GGUF, "A job", row.entry.contender), machine=on_cpu)
            for row in rows
        ),
    )
    assert line(text, "| A job |")[1:] == ["10 s (3%)", "13 s (3%)", "missing: needs llama.cpp on the PATH"]
    assert line(text, "time from GGUF")[2] == "1.30×, **missed** on 1 of 1"


def test_a_softcapped_head_is_held_to_its_own_target(tmp_path):
    rows = [op_row("bare matmul", 0.01, softcap=30.0), op_row("token_logprobs", 0.011, softcap=30.0)]
    text = report(tmp_path, *rows)
    assert line(text, "with a softcap")[1:] == ["at most 1.15×", "1.10×, met on 1 of 1"]
    assert line(text, DEEP)[2] == "not measured"


def test_a_late_host_is_flagged_in_its_row_and_in_the_targets_that_rest_on_it(tmp_path):
    sound = [op_row("bare matmul", 0.01), op_row("token_logprobs", 0.01)]
    own = op_row("token_logprobs, torch backend", 0.001)
    text = report(tmp_path, *sound, own, op_row("Liger-Kernel", 0.02, late=4))
    assert line(text, "| Liger-Kernel |")[1].endswith("**host late** in 4 of 5")
    assert line(text, "fastest peer")[2] == "2.00×, met on 1 of 1, host late on 1"
    assert line(text, DEEP)[2] == "1.00×, met on 1 of 1"


def test_a_wrong_answer_is_a_miss(tmp_path):
    sound = [op_row("bare matmul", 0.01), op_row("token_logprobs", 0.01)]
    wrong = op_row("token_logprobs", None, size=2304, status="wrong answer")
    assert line(report(tmp_path, wrong), DEEP)[2] == "**failed** on 1 of 1"
    assert line(report(tmp_path, *sound), DEEP)[2] == "1.00×, **missed** on 1 of 2"


def test_times_of_different_runs_are_never_divided(tmp_path):
    text = report(tmp_path, op_row("bare matmul", 0.01), op_row("token_logprobs", 0.01, date=LATER))
    assert line(text, DEEP)[2] == "not measured"
    # Nor does a slower yardstick of the same run stand in for the fastest.
    assert line(report(tmp_path, op_row(names.BLOCKED_MATMUL, 0.02, date=LATER)), DEEP)[2] == "not measured"


@pytest.mark.parametrize("short", ["bare matmul", "token_logprobs"])
def test_a_time_ratio_of_under_five_rounds_is_neither_shown_nor_judged(tmp_path, short):
    names = "bare matmul", "token_logprobs"
    rows = [op_row(name, 0.01, rounds=4 if name == short else 5) for name in names]
    text = report(tmp_path, *rows, *(op_row(name, 0.01, size=2304) for name in names))
    assert line(text, DEEP)[2] == "not judged: under 5 rounds"
    assert line(text, "| token_logprobs |")[1:] == [
        "10 ms (3%)<br>1.0 MiB",
        "10 ms (3%), **1.00×**<br>1.0 MiB",
    ]
    assert line(text, "`token_logprobs`: extra memory")[2] == "1.0 MiB, met on 2 of 2"


def test_a_peer_of_too_few_rounds_is_not_passed_over_for_a_slower_one(tmp_path):
    peers = op_row("torch.compile", 0.03), op_row("Liger-Kernel", 0.005, rounds=1)
    text = report(tmp_path, op_row("token_logprobs", 0.01), *peers)
    assert line(text, "fastest peer")[2] == "not judged: under 5 rounds"


@pytest.mark.parametrize(("rounds", "time"), [(5, "2 s (3%), **4.00×**"), (1, "2 s (timed once)")])
def test_a_new_suite_gets_a_table_with_its_speed_and_its_facts(tmp_path, rounds, time):
    rows = [
        replace(
            op_row(name, seconds, rounds=rounds),
            entry=Entry("new", "A job", name, "old", tokens=100, facts={"kl": 0.25}),
        )
        for name, seconds in (("old", 8.0), ("ours", 2.0))
    ]
    text = report(tmp_path, *rows)
    assert line(text, "| new |") == ["new", "old", "ours"]
    assert line(text, "| A job |")[2] == f"{time}<br>50 tokens/s, 1.0 MiB<br>KL 0.2500"


def test_another_card_never_stands_in_for_the_h100_and_its_latest_run_counts(tmp_path, page):
    for folder, seconds, when in ("a", 0.0101, {"date": LATER}), ("b", 0.02, {}):
        for row in (
            op_row("bare matmul", 0.01, device="L4", **when),
            op_row("token_logprobs", seconds, device="L4", **when),
        ):
            write_rows(tmp_path / "results" / folder, row)
    update_page(tmp_path / "results", page)
    assert line(page.read_text(), "| GPU, 16 bits |")[2:] == ["L4", "H100"]
    assert line(page.read_text(), DEEP)[2:] == ["1.01×, met on 1 of 1", "not measured"]


def test_a_page_without_its_marks_is_left_alone(tmp_path, page):
    page.write_text("# Performance\n")
    with pytest.raises(SystemExit, match="generated: targets"):
        update_page(tmp_path, page)
    assert page.read_text() == "# Performance\n"
