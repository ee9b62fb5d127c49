"""Score a tiny random model of every causal-LM class in transformers, against its own logits.

    python -m tests.model.sweep [--from-disk | --streamed] [--multimodal] [MODEL_TYPE...]

Each class runs in a process of its own, with limits on time and memory. Linux only.
"""

import argparse
import copy
import logging
import multiprocessing
import resource
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import ppl
from ppl.model.prefill import WRONG_FROM_CACHE
from tests.model import architectures, reference

TOLERANCE = 1e-4
LEAST_SCORED = LEAST_SHARING = 170
LEAST_STREAMED = 190
_LONGEST = 128
PATHS = ("fused", "replay", "logits")


@dataclass(frozen=True)
class Outcome:
    """`verdict` is the path that scored the model, or "refused", "unbuilt", "WRONG" or "FAILED"."""

    verdict: str
    detail: str = ""
    error: float = 0.0
    shares: bool = False
    packs: bool = False


def judge(model, from_disk=False):
    """Short documents of unequal length in one batch, then two that fill the window, then some that begin alike.

    `from_disk` may be "streamed", which leaves the layers there.
    """
    folder = tempfile.TemporaryDirectory()
    try:
        scorer = _reloaded(model, folder.name, from_disk) if from_disk else ppl.Scorer(model, bos="never")
        window = min(scorer.run.rules.window, _LONGEST)
        texts = reference.documents((window, window - 5, *reference.LENGTHS))
        error = reference.largest_error(scorer, model, texts)
        sharing_error, shares = _with_shared_prefixes(scorer, model)
    except ppl.PplError as error:
        return Outcome("refused", str(error))
    finally:
        folder.cleanup()
    if not error <= TOLERANCE:
        return Outcome("WRONG", f"off by {error:.3g} on the {scorer.engine.head.name} path", error)
    if not sharing_error <= TOLERANCE:
        return Outcome("WRONG", f"off by {sharing_error:.3g} with shared prefixes", sharing_error)
    if (leak := _leak(model)) > 10 * TOLERANCE:
        return Outcome("WRONG", f"scored, though later tokens move earlier logits by {leak:.3g}", error)
    detail = "" if scorer.engine.can_batch else "one window at a time"
    packs = shares and scorer.engine.prefiller.longest_packed > 0
    return Outcome(scorer.engine.head.name, detail, max(error, sharing_error), shares, packs)


def _with_shared_prefixes(scorer, model):
    """The largest error, and whether the header is read once. It is longer than every sliding window.

    A model that reads packed rows does so without a cache, then after a cached header, and then forks alone.
    """
    found = [_sharing_error(scorer, model)]
    if scorer.engine.prefiller.longest_packed:
        scorer.run.budget.tokens = 150
        found.append(_sharing_error(scorer, model))
        with mock.patch("ppl.model.prefill.longest_packed", return_value=0):
            found.append(_sharing_error(scorer, model))
    return max(error for error, _ in found), found[0][1]


# With cheap passes, sharing pays even where a tiny model's cache is large beside its activations.
@mock.patch("ppl.model.batches.CPU_PASS_TOKENS", 16)
def _sharing_error(scorer, model):
    texts = reference.branching()
    with (
        warnings.catch_warnings(record=True, action="always") as said,
        reference.body_inputs(scorer.engine.module) as shapes,
    ):
        nll = reference.our_nll(scorer, texts)
    differs = any("logits differ" in str(warning.message) for warning in said)
    kind = model.config.get_text_config().model_type
    assert not differs or kind in WRONG_FROM_CACHE, (
        "in 16 bits, no check would be sure to see its cache's fault"
    )
    own = reference.own_nll(model, texts)
    error = float(abs(nll - own).max())
    if error > TOLERANCE:
        # Some tiny models magnify rounding. As much as float32 costs the model itself is no fault of sharing.
        error = max(
            error - float(abs(reference.own_nll(copy.deepcopy(model).double(), texts) - own).max()), 0
        )
    return error, sum(rows * width for rows, width in shapes) < 0.75 * sum(map(len, texts))


def _reloaded(model, folder, how):
    model.save_pretrained(folder)
    # Several batches, so that their passes take turns.
    streaming = {"stream_layers": True, "batch_tokens": 64} if how == "streamed" else {}
    return ppl.Scorer(folder, device="cpu", bos="never", **streaming)


def _leak(model):
    """Agreeing with a model's own logits is not enough if those have seen their targets."""
    ids, other = reference.documents((24, 24))
    first, second = (reference.own_logits(model, ids[:13] + rest[13:])[:13] for rest in (ids, other))
    return float((first - second).nan_to_num().abs().max())


def isolated(build, from_disk=False, seconds=120, spare_bytes=4 << 30):
    """The outcome of judging what `build` returns, even if that hangs, runs out of memory or crashes."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(build, from_disk, sender, spare_bytes))
    process.start()
    sender.close()
    verdict = "unbuilt"
    try:
        while receiver.poll(seconds):
            if (outcome := receiver.recv()) is not None:
                return outcome
            verdict = "FAILED"
        return Outcome(verdict, f"no answer in {seconds} s")
    except EOFError:
        return Outcome(verdict, "its process died")
    finally:
        process.kill()
        process.join()


def _child(build, from_disk, sender, spare_bytes):
    torch.set_num_threads(1)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare_bytes,) * 2)
    verdict = "unbuilt"
    try:
        model = build()
        # From here on, a failure is the driver's.
        sender.send(None)
        verdict = "FAILED"
        sender.send(judge(model, from_disk))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        sender.send(Outcome(verdict, f"{cause} ({Path(place.filename).name}:{place.lineno})"))


def summary(outcomes):
    """The counts and exceptions, and whether the sweep has passed."""
    groups = defaultdict(dict)
    for name, outcome in outcomes.items():
        groups[outcome.verdict][name] = outcome
    scored = [outcome for path in PATHS for outcome in groups[path].values()]
    worst = max((outcome.error for outcome in scored), default=0.0)
    lines = [
        f"transformers {transformers.__version__}, torch {torch.__version__}: {len(outcomes)} model types",
        f"scored: {len(scored)}, with a largest error of {worst:.1e} nats",
    ]
    if sharing := sum(outcome.shares for outcome in scored):
        others = ", ".join(name for name, it in outcomes.items() if it.verdict in PATHS and not it.shares)
        lines.append(f"sharing prefixes: {sharing}; not {others}")
        lines.append(f"reading packed rows: {sum(outcome.packs for outcome in scored)}")
    for verdict in (*PATHS, "refused", "unbuilt", "WRONG", "FAILED"):
        lines.append(f"{verdict}: {len(groups[verdict])}")
        exceptions = {name: it for name, it in groups[verdict].items() if it.detail or verdict != "fused"}
        lines += [f"    {name} {outcome.detail}".rstrip() for name, outcome in exceptions.items()]
    return "\n".join(lines), len(scored), len(groups["WRONG"]) + len(groups["FAILED"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", help="such as llama; all of them by default")
    parser.add_argument(
        "--multimodal", action="store_true", help="sweep the image-text-to-text classes instead"
    )
    parser.add_argument("--from-disk", action="store_true", help="save each model, and score its folder")
    parser.add_argument(
        "--streamed", dest="from_disk", action="store_const", const="streamed", help="and stream its layers"
    )
    arguments = parser.parse_args()
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    multimodal = [
        name for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name not in causal
    ]
    names = arguments.model_types or (multimodal if arguments.multimodal else causal)
    if unknown := [name for name in names if not architectures.exists(name)]:
        parser.error(f"transformers {transformers.__version__} has no model type {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("ppl").disabled = True
    torch.set_num_threads(1)
    # Once, so that each process starts with everything imported.
    judge(architectures.build("llama"), arguments.from_disk)

    outcomes = {}
    for name in names:
        outcomes[name] = isolated(partial(architectures.build, name), arguments.from_disk)
        print(f"{name}: {outcomes[name].verdict}", file=sys.stderr, flush=True)
    text, scored, faults = summary(outcomes)
    print(text)
    sharing = sum(outcome.shares for outcome in outcomes.values())
    is_streamed = arguments.from_disk == "streamed"
    is_enough = (
        scored >= LEAST_STREAMED if is_streamed else scored >= LEAST_SCORED and sharing >= LEAST_SHARING
    )
    return int(faults > 0 or (names is causal and not is_enough))


if __name__ == "__main__":
    sys.exit(main())
