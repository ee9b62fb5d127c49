"""What the project aims for, and how a device's rows compare."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.report.devices import (
    ROUNDS_FOR_A_RATIO,
    CaseRows,
    Device,
    TooFewRoundsError,
    facts,
    time_ratio,
)
from benchmarks.support import names

MIB = 2**20
NOT_MEASURED = "not measured"
LOWER_BOUNDS = {*names.MATMULS, names.WEIGHT_READ}
OWN = {
    names.LOGPROBS,
    names.STATS,
    names.VARIANCE,
    names.DIVERGENCE,
    names.TORCH_LOGPROBS,
    names.TORCH_DIVERGENCE,
}

SIDES = {"at most": operator.le, "at least": operator.ge, "above": operator.gt}

Figure = Callable[[CaseRows, str], float | None]


@dataclass(frozen=True)
class Target:
    """A bound on one figure of one contender."""

    what: str
    suite: str
    contender: str
    figure: Figure
    side: Literal["at most", "at least", "above"]
    bound: float
    unit: str = "×"
    applies: Callable[[dict[str, Any]], bool] = lambda facts: True

    def __str__(self) -> str:
        return f"{self.side} {self.bound:g}{self.unit}"

    def verdict(self, device: Device) -> str:
        """The range over the cases that it applies to. A case on which our own contender broke is a miss."""
        cases = [case for case in device.cases(self.suite).values() if self.applies(facts(case))]
        cases = [case for case in cases if self.contender in case]
        broken = sum(case[self.contender].status != "ok" for case in cases)
        try:
            figures = [found for case in cases if (found := self.figure(case, self.contender)) is not None]
        except TooFewRoundsError:
            return f"not judged: under {ROUNDS_FOR_A_RATIO} rounds"
        if not figures:
            return f"**failed** on {broken} of {broken}" if broken else NOT_MEASURED
        digits = 2 if self.unit == "×" else 1
        ends = dict.fromkeys(f"{end(figures):.{digits}f}" for end in (min, max))
        count = broken + len(figures)
        missed = count - sum(SIDES[self.side](figure, self.bound) for figure in figures)
        outcome = f"**missed** on {missed} of {count}" if missed else f"met on {count} of {count}"
        return f"{' to '.join(ends)}{self.unit}, {outcome}{self._late_note(cases)}"

    def _late_note(self, cases: list[CaseRows]) -> str:
        """Count the ratios that rest on a row in which the host was late, by leaving such rows out."""
        if self.unit != "×":
            return ""
        late = sum(
            self.figure(case, self.contender) != self.figure(_punctual(case), self.contender)
            for case in cases
        )
        return f", host late on {late}" if late else ""


def _punctual(case: CaseRows) -> CaseRows:
    return {name: row for name, row in case.items() if not row.late_rounds}


def time_over(*yardsticks: str) -> Figure:
    """The contender's time over the fastest yardstick's."""
    return lambda case, contender: time_ratio(case, contender, *yardsticks)


def speed_over(*peers: str) -> Figure:
    """The fastest peer's time over the contender's."""
    return lambda case, contender: (ratio := time_ratio(case, contender, *peers)) and 1 / ratio


def speed_over_fastest_peer(case: CaseRows, contender: str) -> float | None:
    return speed_over(*case.keys() - LOWER_BOUNDS - OWN)(case, contender)


def extra_mib(case: CaseRows, contender: str) -> float | None:
    return case[contender].peak_extra_bytes / MIB if case[contender].stats else None


def fact_over(fact: str, other: str) -> Figure:
    """One of a row's facts over another."""

    def figure(case: CaseRows, contender: str) -> float | None:
        own = case[contender].entry.facts
        return own[fact] / own[other] if case[contender].stats else None

    return figure


def resident_over_one_model_and_a_head(case: CaseRows, contender: str) -> float | None:
    own, alone = (case[name].entry.facts if name in case else {} for name in (contender, names.SCORE_COMMAND))
    if "resident_mib" not in own.keys() & alone.keys():
        return None
    return own["resident_mib"] / (alone["resident_mib"] + own["head_mib"])


def resident_mib(case: CaseRows, contender: str) -> float | None:
    return case[contender].entry.facts.get("resident_mib")


def larger_of_the_shares(case: CaseRows, contender: str) -> float | None:
    own = case[contender].entry.facts
    return max(own["read_shares"], own["tokenized_shares"]) if case[contender].stats else None


def memory_over(yardstick: str) -> Figure:
    def figure(case: CaseRows, contender: str) -> float | None:
        own, other = (extra_mib(case, name) if name in case else None for name in (contender, yardstick))
        return own / other if own and other else None

    return figure


def _five_shot(facts: dict[str, Any]) -> bool:
    return facts["task"] == names.FIVE_SHOT


def _many_rows(facts: dict[str, Any]) -> bool:
    return facts["rows"] == 8192


def _deep(facts: dict[str, Any]) -> bool:
    return _many_rows(facts) and facts["hidden_size"] >= 2048


def _one_text(model: str) -> Callable[[dict[str, Any]], bool]:
    return lambda facts: facts["model"].startswith(model) and facts["documents"] == 1


_OP = names.OP, names.LOGPROBS
_KL = names.DIVERGENCE_SUITE, names.DIVERGENCE
_CHOOSE = names.CHOICES, names.CHOOSE
_HOST = names.HOST_SUITE, names.HOST_ON_ONE_CORE, time_over(names.TOKENIZER_ALONE)
_OVER_MATMUL = time_over(*names.MATMULS)
_OVER_GUIDE = speed_over(names.GUIDE_LOOP, names.GUIDE_LOOP_WITHOUT_CUDNN)
_ANYWHERE = [
    Target(
        "`token_stats`: time with the variance over that without", names.OP, names.VARIANCE,
        time_over(names.STATS), "at most", 1.1,
    ),
    Target(
        "5-shot choices: positions read over distinct tokens, after a `Scorer`'s first call", *_CHOOSE,
        fact_over("positions", "distinct_tokens"), "at most", 1.3, applies=_five_shot,
    ),
    Target(
        "5-shot choices: speed over no sharing", *_CHOOSE, speed_over(names.UNSHARED), "at least", 8,
        applies=_five_shot,
    ),
    Target(
        "5-shot choices: speed over lm-eval's `hf`", *_CHOOSE, speed_over(names.HF), "at least", 10,
        applies=_five_shot,
    ),
    Target("Any choices: time over no sharing", *_CHOOSE, time_over(names.UNSHARED), "at most", 1.02),
    Target(
        "`token_divergence`: extra memory, N=8192, V=262144", *_KL, extra_mib, "at most", 64, " MiB",
        lambda facts: _many_rows(facts) and facts["vocab_size"] == 262144,
    ),
    Target("Ten times the text: time", names.SCALING, names.TEN_TEXTS, time_over(names.ONE_TEXT), "at most", 10.5),
]  # fmt: skip
TARGETS = {
    "cpu": [
        Target("`token_logprobs`: time over the fastest matmul", *_OP, _OVER_MATMUL, "at most", 1.1),
        Target("`token_stats`: time over the fastest matmul", names.OP, names.STATS, _OVER_MATMUL, "at most", 1.25),
        Target("`token_divergence`: time over the fastest pair of matmuls", *_KL, _OVER_MATMUL, "at most", 1.25),
        Target(
            "End to end: speed over the guide's loop, distilgpt2, one text", names.END_TO_END,
            names.SCORER, _OVER_GUIDE, "at least", 1.25, applies=_one_text("distilgpt2"),
        ),
        Target(
            "End to end: speed over the guide's loop, Gemma 3 270M shape, one text", names.END_TO_END,
            names.SCORER, _OVER_GUIDE, "at least", 1.7, applies=_one_text("Gemma 3"),
        ),
        Target(
            "SmolLM2-135M, window 2,048: time over its multiplications at the best rate", names.MATMUL_BOUND,
            names.SCORER, _OVER_MATMUL, "at most", 1.4,
        ),
        Target(
            "Few-shot items on a new `Scorer`: positions over distinct tokens, less one branch that is read again",
            names.FEW_SHOT, names.CHOOSE, fact_over("unchecked_positions", "distinct_tokens"), "at most", 1.3,
        ),
        Target(
            "The host on one core: time over the tokenizer alone, short documents", *_HOST, "at most", 1.05,
            applies=lambda facts: facts["form"] == names.SHORT_DOCUMENTS,
        ),
        Target(
            "The host on one core: time over the tokenizer alone, one long text", *_HOST, "at most", 0.55,
            applies=lambda facts: facts["form"] == names.LONG_TEXT,
        ),
        Target(
            "lm-eval: speed of `fused` over `hf`", names.LM_EVAL, names.FUSED, speed_over(names.HF),
            "at least", 1.3,
        ),
        Target(
            "Start-up: time over three lines of transformers", names.START, names.SCORE_COMMAND,
            time_over(names.SHORT_SCRIPT), "at most", 1.1,
        ),
        Target(
            "Whole command: time from GGUF over that from safetensors", names.GGUF, names.FROM_GGUF,
            time_over(names.FROM_SAFETENSORS), "at most", 1.2,
        ),
        Target(
            "Against a reference: time over scoring alone and the base head's matmul", names.ONE_MORE,
            names.AGAINST_REFERENCE, time_over(names.ALONE_AND_MATMUL), "at most", 1.1,
        ),
        Target(
            "KL's statistics, by position and by confidence: time over the comparison's", names.KL_BREAKDOWNS,
            names.KL_STATISTICS, time_over(names.AGAINST_REFERENCE), "at most", 0.02,
        ),
        Target(
            "Leaderboard of six: speed over six calls of `compare`", names.LEADERBOARD, names.ONE_LEADERBOARD,
            speed_over(names.SIX_COMPARES), "at least", 1.4,
        ),
        Target(
            "Against a reference: resident memory over that of one model and one more head", names.KL_COMMAND,
            names.COMPARE_COMMAND, resident_over_one_model_and_a_head, "at most", 1.05,
        ),
        Target(
            "A reference's size over that of its hidden states and head", names.KL_COMMAND, names.COMPARE_COMMAND,
            fact_over("stored_mib", "needed_mib"), "at most", 1.1,
        ),
        Target(
            "Against a reference, ten times the text: memory", names.REFERENCE_SCALING, names.TEN_TEXTS,
            memory_over(names.ONE_TEXT), "at most", 1.05,
        ),
        Target(
            "One job among many: bytes read or tokenized, over its share", names.DIVIDING, names.ONE_JOB,
            larger_of_the_shares, "at most", 1.2,
        ),
        Target(
            "One job among many: time over listing all files and scoring its own", names.DIVIDING, names.ONE_JOB,
            time_over(names.OWN_FILES), "at most", 1.2,
        ),
        Target(
            "Merging 1,000 runs of 10 million documents in all: resident memory", names.MERGING, names.MANY_RUNS,
            resident_mib, "at most", 1024, " MiB",
        ),
        Target(
            "Merging ten times the runs: time", names.MERGING, names.MANY_RUNS,
            time_over(names.A_TENTH_OF_THE_RUNS), "at most", 10.5,
        ),
        Target(
            "Llama 3 8B's shape under `--max-memory 6GiB`: resident memory", names.LARGE_MODEL, names.IN_SIX_GIB,
            resident_mib, "at most", 6144, " MiB",
        ),
        Target(
            "A token shard of 2 GiB: resident memory that reading it adds", names.TOKEN_FILES, names.INTO_WINDOWS,
            resident_mib, "at most", 64, " MiB",
        ),
        Target(
            "A 1B model, streamed: time over that of the whole model", names.STREAMING, names.STREAMED,
            time_over(names.HELD_WHOLE), "at most", 1.1,
        ),
        *(
            Target(
                f"Streamed, {name}: resident memory over `--max-memory`", names.STREAMED_MEMORY, name,
                fact_over("resident_mib", "limit_mib"), "at most", 1,
            )
            for name in (names.TWICE_THE_LAYERS, names.TEN_TEXTS)
        ),
        *_ANYWHERE,
    ],
    "cuda": [
        Target(
            "`token_logprobs`: time over the bare matmul, N=8192, D ≥ 2048", *_OP, _OVER_MATMUL, "at most", 1.05,
            applies=lambda facts: _deep(facts) and not facts.get("softcap"),
        ),
        Target(
            "`token_logprobs`: time over the bare matmul, N=8192, with a softcap", *_OP, _OVER_MATMUL, "at most", 1.15,
            applies=lambda facts: _many_rows(facts) and bool(facts.get("softcap")),
        ),
        Target(
            "`token_logprobs`: time over the bare matmul, N=8192, D < 2048", *_OP, _OVER_MATMUL, "at most", 1.25,
            applies=lambda facts: _many_rows(facts) and not _deep(facts) and not facts.get("softcap"),
        ),
        Target("`token_logprobs`: speed over the fastest peer that ran", *_OP, speed_over_fastest_peer, "above", 1),
        Target(
            "`token_logprobs`: time over reading the weight, N=64", *_OP, time_over(names.WEIGHT_READ),
            "at most", 1.3, applies=lambda facts: facts["rows"] == 64,
        ),
        Target("`token_logprobs`: extra memory, N=8192", *_OP, extra_mib, "at most", 32, " MiB", _many_rows),
        Target(
            "`token_stats`: time over `token_logprobs`, D ≥ 2048", names.OP, names.STATS,
            time_over(names.LOGPROBS), "at most", 1.15, applies=lambda facts: facts["hidden_size"] >= 2048,
        ),
        Target(
            "`token_divergence`: time over two bare matmuls, D ≥ 2048", *_KL, _OVER_MATMUL,
            "at most", 1.25, applies=_deep,
        ),
        Target(
            "End to end: speed over the guide's loop, Gemma 3 270M shape, one text", names.END_TO_END,
            names.SCORER, _OVER_GUIDE, "at least", 4, applies=_one_text("Gemma 3"),
        ),
        *_ANYWHERE,
    ],
}  # fmt: skip
