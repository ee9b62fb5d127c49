"""The windows against the rules, which are restated here token by token."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ppl.core import windows

PREFIX = "prefix"
RULES = st.sampled_from(["never", "document", "window"])


@st.composite
def shapes(draw):
    window = draw(st.integers(2, 24))
    return draw(st.integers(0, 120)), window, draw(st.integers(1, window))


def contexts(planned):
    """Each scored token with all that the model reads before it, in the order of scoring."""
    return [
        (target, [PREFIX] * window.prefixed + list(range(window.start, target)))
        for window in planned
        for target in range(window.first_target, window.stop)
    ]


def slide(sequence, window, stride, lead=()):
    scored, reached = [], 0
    for start in range(0, len(sequence), stride):
        chunk = sequence[start : start + window]
        scored += [
            (token, [*lead, *chunk[:at]])
            for at, token in enumerate(chunk)
            if start + at >= reached and (at or lead)
        ]
        reached = start + len(chunk)
        if reached == len(sequence):
            break
    return scored


def chunks(count, window, bos):
    sequence = [PREFIX] * (bos != "never") + list(range(count))
    return [sequence[start : start + window] for start in range(0, len(sequence) - window + 1, window)]


@settings(max_examples=400)
@given(shapes(), RULES)
def test_sliding_scores_the_tokens_that_the_rules_name_with_their_context(shape, bos):
    count, window, stride = shape
    tokens = list(range(count))
    expected = {
        "never": slide(tokens, window, stride),
        "document": slide([PREFIX, *tokens], window, stride),
        "window": slide(tokens, window - 1, min(stride, window - 1), lead=[PREFIX]),
    }
    assert contexts(windows.sliding(count, window, stride, bos)) == expected[bos]


@settings(max_examples=400)
@given(shapes(), RULES)
def test_no_token_is_scored_twice_and_only_a_windows_first_is_skipped(shape, bos):
    count, window, stride = shape
    scored = [target for target, _ in contexts(windows.sliding(count, window, stride, bos))]
    skipped = set() if bos != "never" else {0}
    if stride == window and bos != "window":
        skipped = set(range(-(bos == "document"), count, window))
    assert scored == [token for token in range(count) if token not in skipped]


@given(shapes(), st.sampled_from(["never", "document"]))
def test_gptq_scores_whole_chunks_from_their_second_token(shape, bos):
    count, window, _ = shape
    expected = [(chunk[at], chunk[:at]) for chunk in chunks(count, window, bos) for at in range(1, window)]
    assert contexts(windows.gptq(count, window, window, bos)) == expected


@given(shapes(), st.sampled_from(["never", "window"]))
def test_llama_cpp_scores_second_halves_and_overwrites_first_tokens_with_the_bos(shape, bos):
    count, window, _ = shape
    read = [chunk if bos == "never" else [PREFIX, *chunk[1:]] for chunk in chunks(count, window, bos)]
    expected = [(chunk[at], chunk[:at]) for chunk in read for at in range(window // 2 + 1, window)]
    assert contexts(windows.llama_cpp(count, window, window, bos)) == expected


@given(shapes())
def test_lm_eval_scores_every_token_once_and_fills_its_last_window(shape):
    count, window, _ = shape
    scored = contexts(windows.lm_eval(count, window, window, "document"))
    assert [target for target, _ in scored] == list(range(count))
    assert not scored or len(scored[-1][1]) == min(count, window)


@settings(max_examples=300)
@given(shapes(), st.integers(1, 100), RULES)
def test_a_completion_is_scored_whole_within_the_window(shape, prompt, bos):
    completion, window, stride = shape
    scored = contexts(windows.completion(prompt + completion, prompt, window, stride, bos))
    assert [target for target, _ in scored] == list(range(prompt, prompt + completion))
    assert all(1 <= len(context) < window for _, context in scored)
    if 0 < completion < window:
        assert len(scored[-1][1]) == min(window, prompt + completion + (bos != "never")) - 1
