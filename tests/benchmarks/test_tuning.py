"""Which tile wins, and what the table then chooses."""

import itertools
import shutil
from dataclasses import replace
from fnmatch import fnmatch
from multiprocessing.pool import ThreadPool

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.support import record
from benchmarks.support.heads import TINY, HeadCase, draw_inputs
from benchmarks.support.machine_code import MachineCode
from benchmarks.tuning import adopt, screening, timing
from benchmarks.tuning.answers import check_results
from benchmarks.tuning.contests import contests
from benchmarks.tuning.standings import Standings
from benchmarks.tuning.timing import Trial, time_trials, winner
from fused_logprobs import reference
from fused_logprobs.gpu.cards import KNOWN_CARDS, card_of
from fused_logprobs.gpu.tiles import SHIPPED_TABLE, Problem, Tile, TorchRule, read_rules, write_rules
from tests.benchmarks.support import machine

H100 = KNOWN_CARDS["H100"]
KERNELS = ["logprobs", "stats", "divergence"]
EVERY_CONTEST = [contest for kernel in KERNELS for contest in contests(kernel, tiny=False)]
TILES = [Tile(64, columns, 32, 4, 2) for columns in (32, 64, 128)]


def trial(place, *seconds, fault=""):
    return Trial(TILES[place], fault, dict(zip("ab", seconds, strict=False)))


@pytest.mark.parametrize(
    ("trials", "place"),
    [
        pytest.param([trial(0, 1.0), trial(1, 0.9), trial(2, 0.8)], 2, id="fastest"),
        pytest.param([trial(0, 1.0), trial(1, 0.99)], 0, id="within noise"),
        pytest.param([trial(0, 1.0), trial(1, 0.1, fault="wrong answer")], 0, id="fast but wrong"),
        pytest.param([trial(0, 0.1, fault="wrong answer"), trial(1, 1.0)], 1, id="the present tile is wrong"),
        pytest.param([trial(0, 1.0, 100.0), trial(1, 0.5, 110.0)], 1, id="each shape counts alike"),
    ],
)
def test_the_winner(trials, place):
    assert winner(trials).tile == TILES[place]


def test_there_is_no_winner_among_faulty_tiles():
    assert winner([trial(0, fault="spills")]) is None


@pytest.mark.parametrize(
    ("kernel", "field"),
    [("logprobs", 0), *itertools.product(["stats"], range(4)), *itertools.product(["divergence"], range(5))],
)
def test_an_error_in_any_result_is_caught(kernel, field):
    inputs = draw_inputs(HeadCase(TINY, 16), torch.device("cpu"), torch.float16)
    other = [inputs.perturbed.hidden, inputs.perturbed.head] if kernel == "divergence" else []
    exact = getattr(reference, f"token_{kernel}")(inputs.hidden, inputs.head, *other, inputs.targets)
    results = [exact] if kernel == "logprobs" else list(exact)
    check_results(kernel, results, inputs)
    results[field][5] += 0.002 if results[field].is_floating_point() else 1
    with pytest.raises(AssertionError):
        check_results(kernel, results, inputs)


@pytest.mark.parametrize(
    ("row", "error", "from_call", "fault"),
    [
        (0, 1.0, 1, "wrong answer: off by 1"),
        (1, 1.0, 1, "wrong answer: 1 nats from another tile"),
        (0, 1e-5, 2, "wrong answer: a repeat gave other bits"),
    ],
)
def test_a_tile_that_errs_is_out_and_the_others_are_timed(monkeypatch, row, error, from_call, fault):
    """Of 130 rows, the second has no float64 answer."""
    calls, run = itertools.count(1), timing.run

    def erring(planned):
        results = run(planned)
        if planned.launches[0].arguments[-1].columns.value == TILES[1].columns and next(calls) >= from_call:
            results[0][row] += error
        return results

    monkeypatch.setattr(timing, "run", erring)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sound, faulty = trials = [Trial(TILES[2]), Trial(TILES[1])]
    case = HeadCase(replace(TINY, vocab_size=60), 130)
    time_trials(trials, "logprobs", case, card_of(device), device, torch.float16)
    assert faulty.fault.startswith(fault)
    assert (sound.fault, list(sound.seconds)) == ("", [str(case)])


@pytest.mark.parametrize(
    "flaw",
    [{"shared_memory": 232449}, {"spilled_bytes": 8}, {"skippable_wait": True}, {"serialized": True}],
    ids=str,
)
def test_machine_code_that_could_not_ship_is_refused(flaw):
    code = MachineCode(
        232448, 255, 0, "wgmma", "tma", plain_tf32=False, serialized=False, skippable_wait=False
    )
    assert not screening.fault(code, H100)
    assert screening.fault(replace(code, **flaw), H100)


@pytest.mark.parametrize("name", KNOWN_CARDS)
def test_every_card_has_challengers_in_every_contest(name):
    for contest in EVERY_CONTEST:
        assert len(contest.tiles(KNOWN_CARDS[name])) >= 3


@pytest.mark.parametrize("contest", EVERY_CONTEST, ids=str)
def test_every_contest_on_hopper_has_tiles_of_which_two_programs_fit_a_processor(contest):
    """A processor has 228 KiB of shared memory and 65,536 registers. A program takes 1 KiB beyond its own."""
    overlapping = [tile for tile in contest.tiles(H100) if tile.registers]
    assert len(overlapping) >= 2
    for tile in overlapping:
        assert 2 * (tile.operand_bytes(contest.kernel, 2) + 2048) <= 228 * 1024
        assert 2 * 32 * tile.warps * tile.registers <= 65536


def test_a_tile_whose_softcap_build_spills_still_competes_for_plain_heads(monkeypatch):
    def compile_build(build, card):
        return "spills" if build.inputs().head.softcap else ""

    monkeypatch.setattr(screening, "compile_build", compile_build)
    with ThreadPool(1) as pool:
        verdicts = screening.screen(EVERY_CONTEST, H100, torch.bfloat16, pool)
    for contest, faults in verdicts.items():
        _, *challengers = faults.values()
        assert set(challengers) == {"" if contest.plain else "spills"}
    assert {contest.kernel for contest in verdicts if contest.plain} == set(KERNELS)


def decide(folder, chosen, torch_trial, resume=False):
    """In each contest, the second tile wins in 1 s."""
    standings = Standings(folder, EVERY_CONTEST, H100, replace(machine(), versions={"triton": "3.6"}), resume)
    for contest in (each for kernel in KERNELS for each in standings.undecided(kernel) if each in chosen):
        standings.add(contest, [trial(0, 2.0), trial(1, 1.0), torch_trial])
    return read_rules(folder / "tiles.json")


@pytest.mark.parametrize(
    ("seconds", "fault", "named"), [(0.9, "", True), (0.99, "", False), (0.1, "wrong", False)]
)
def test_the_torch_backend_is_named_only_where_it_is_right_and_clearly_faster(
    tmp_path, seconds, fault, named
):
    table = decide(tmp_path, EVERY_CONTEST, Trial(None, fault, {"a": seconds}))
    assert isinstance(table[0], TorchRule) == named
    assert [rule.tile for rule in table[named:]] == len(EVERY_CONTEST) * [TILES[1]]


def test_tuning_in_three_parts_gives_the_table_and_the_times_of_one_run(tmp_path):
    quick = Trial(None, "", {"a": 0.5})
    for stop in 2, 7, None:
        table = decide(tmp_path / "parts", EVERY_CONTEST[:stop], quick, resume=True)
        assert len(table) == (stop or len(EVERY_CONTEST) + 1)
    decide(tmp_path / "whole", EVERY_CONTEST, quick)
    for name in "tiles.json", "tile_times.jsonl":
        assert (tmp_path / "parts" / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_adopting_tiles_drops_an_older_rule_for_the_torch_backend():
    old, other_card = TorchRule(["sm_90"], 16), TorchRule(["sm_75"], 16)
    new = EVERY_CONTEST[0].rule(H100, TILES[0], "H100")
    assert adopt.merge_rules([new], [old, other_card]) == [new, other_card]


@pytest.fixture
def tuned(tmp_path):
    """An H100's results, in which each contest has a winner of its own, and a copy of the shipped table."""
    rules = [
        each.rule(H100, Tile(64, 64, 32, 4, 2 + place, tma=True), "H100")
        for place, each in enumerate(EVERY_CONTEST)
    ]
    run = record.Record.begin(tmp_path / "results", machine())
    write_rules(run.folder / "tiles.json", rules)
    for step in "tiles", "tests":
        run.add(record.Outcome(step, "passed", 1, ""))
    return (
        run,
        shutil.copy(SHIPPED_TABLE, tmp_path / "table.json"),
        dict(zip(EVERY_CONTEST, rules, strict=True)),
    )


def first_rule(table, card, problem):
    return next(
        rule
        for rule in read_rules(table)
        if any(fnmatch(card.arch, arch) for arch in rule.archs) and rule.covers(problem)
    )


def test_adopted_winners_serve_their_own_jobs_and_no_others(tuned):
    run, table, winners = tuned
    adopt.main([str(run.folder), "--table", str(table)])
    for contest, rule in winners.items():
        for shape in contest.shapes:
            problem = Problem(
                contest.kernel, torch.bfloat16, contest.rows, shape.hidden_size, True, contest.plain
            )
            assert first_rule(table, H100, problem) == rule
            others = [(KNOWN_CARDS["B200"], problem), (H100, replace(problem, dtype=torch.float32))]
            for card, other in [*others, (H100, replace(problem, tma_aligned=False))]:
                assert first_rule(table, card, other) == first_rule(SHIPPED_TABLE, card, other)


def test_adopting_drops_the_rules_that_it_replaces(tuned):
    run, table, winners = tuned
    for _ in range(2):
        adopt.main([str(run.folder), "--table", str(table)])
    own = [
        rule for rule in read_rules(table) if rule.archs == ["sm_90"] and rule.bits == 16 and rule.tile.tma
    ]
    assert own == list(winners.values())


@pytest.mark.parametrize(
    ("step", "status"), [("tests", "failed"), ("tests", "out of time"), ("tiles", "passed")]
)
def test_tiles_that_the_tests_have_not_passed_on_are_not_adopted(tuned, step, status):
    run, table, _ = tuned
    run.add(record.Outcome(step, status, 1, ""))
    with pytest.raises(SystemExit, match="have not passed"):
        adopt.main([str(run.folder), "--table", str(table)])
    assert table.read_text() == SHIPPED_TABLE.read_text()
