"""With no options, a text gets the ids and the context that its model was trained with."""

import json

import pytest
import torch
from transformers import Gemma2Config, Gemma2ForCausalLM

import ppl
from ppl.core.signature import signature_fields
from tests import chats, tiny
from tests.chats import assistant, call, shown, user
from tests.storage.test_released_formats import as_format_2

LONG_MODEL = tiny.model(context=2400, width=8)
PROMPT = "<open>user:Hi<close><open>assistant:"


def loss(model, ids, first=1):
    return pytest.approx(float(tiny.plain_nll(model, ids)[first - 1 :].sum()), rel=1e-5)


def with_bos_in_template():
    tokenizer = chats.tokenizer_with("{{ bos_token }}" + chats.TEMPLATE)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    return tokenizer


def test_a_bos_that_only_the_chat_template_writes_is_given_to_plain_text():
    tokenizer = with_bos_in_template()
    ids, scorer = tokenizer.encode("the river"), ppl.Scorer(chats.MODEL, tokenizer)
    expected = loss(chats.MODEL, [tokenizer.bos_token_id, *ids])
    assert scorer.score("the river").nll == expected
    assert -sum(word.logprob for word in scorer.words("the river")) == expected
    assert signature_fields(scorer.score("the river").signature)["bos"] == "window"
    assert ppl.perplexity(chats.MODEL, "the river", tokenizer=tokenizer, bos="never").nll == loss(
        chats.MODEL, ids
    )
    other_tool = ppl.perplexity(chats.MODEL, "the river", tokenizer=tokenizer, protocol="gptq", window=9)
    assert other_tool.nll == loss(chats.MODEL, ids)


def test_a_prompt_that_the_chat_template_wrote_is_read_as_markup():
    scorer, tokenizer = chats.scorer_with(), chats.tokenizer_with()
    ids = tokenizer.encode(f"{PROMPT}No.<close>")
    whole = scorer.score(f"{PROMPT}No.<close>")
    assert whole.nll == loss(chats.MODEL, ids)
    assert signature_fields(whole.signature)["special_tokens"] == "markup"
    pair = {"prompt": PROMPT, "completion": "No.<close>"}
    assert scorer.score(pair).nll == loss(chats.MODEL, ids, first=len(ids) - 4)
    assert chats.scorer_with(special_tokens="text").score(pair).tokens == len("No.<close>")


@pytest.mark.parametrize(
    "page", [f"A prompt looks like {PROMPT}", "<open> begins a turn, and <close> ends it."]
)
def test_a_page_that_mentions_special_tokens_stays_text(page):
    with pytest.warns(ppl.PplWarning, match="read as ordinary text: 1"):
        result = chats.scorer_with().score(page)
    assert result.nll == loss(chats.MODEL, chats.tokenizer_with().encode(page, split_special_tokens=True))
    assert "special_tokens" not in result.signature


def test_a_chat_a_completion_and_a_choice_are_whole_on_a_model_with_room_for_them(tmp_path):
    tokenizer, question = (
        chats.tokenizer_with(),
        tiny.prose(600).encode("ascii", "ignore").decode()[:2200] + ". ",
    )
    scorer = ppl.Scorer(LONG_MODEL, tokenizer)
    chat, pair = [user(question), assistant("No.")], {"prompt": question, "completion": "No."}
    ids = tokenizer.encode(question + "No.")
    assert len(ids) > 2048
    assert scorer.score(pair).nll == loss(LONG_MODEL, ids, first=len(ids) - 3)
    (item,) = scorer.choose({"prompt": question[:-1], "choices": [" No.", " Yes."], "answer": 0}).items
    assert -item.logprobs[0] == loss(LONG_MODEL, ids, first=len(ids) - 4)

    ids = tokenizer.encode(f"<open>user:{question}<close><open>assistant:No.<close>")
    whole = scorer.score({"messages": chat}, out=tmp_path, save_reference=True)
    assert (whole.nll, whole.cut_documents) == (loss(LONG_MODEL, ids, first=len(ids) - 4), 0)
    assert signature_fields(whole.signature)["longest_window"] == str(len(ids))
    against = ppl.compare(tmp_path, LONG_MODEL, {"messages": chat})
    assert (against.other.nll, against.other.signature) == (pytest.approx(whole.nll), whole.signature)
    with pytest.warns(ppl.PplWarning, match="did not fit"):
        assert ppl.perplexity(LONG_MODEL, pair, tokenizer=tokenizer, window=2048).cut_documents == 1
    plain = scorer.score(question)
    assert plain.nll == pytest.approx(
        tiny.plain_sliding(LONG_MODEL, tokenizer.encode(question), 2048, 1024)[0]
    )
    assert "longest_window" not in plain.signature


def test_a_turn_of_which_the_template_writes_nothing_is_counted_and_not_scored():
    scorer = chats.scorer_with(chats.TEMPLATE.replace(chats.CALLS, ""))
    chat = [
        user("Hi"),
        assistant("", tool_calls=[call("close", {})]),
        user("So?"),
        assistant(""),
        user("Well?"),
    ]
    chat = {"messages": [*chat, assistant("No.")]}
    with pytest.warns(ppl.PplWarning, match="writes nothing of them: 1"):
        assert [part.partition("»")[0] for part in shown(scorer, chat).split("«")[1:]] == [
            "<close>",
            "No.<close>",
        ]


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
@pytest.mark.parametrize(
    ("model", "tokenizer", "earlier", "document"),
    [
        (chats.MODEL, with_bos_in_template(), {"bos": "never"}, "the river"),
        (chats.MODEL, chats.tokenizer_with(), {"special_tokens": "text"}, PROMPT),
        (LONG_MODEL, chats.tokenizer_with(), {"window": 2048}, {"prompt": "a " * 1100, "completion": "b"}),
    ],
    ids=["BOS", "markup", "long"],
)
def test_a_run_under_the_earlier_defaults_opens_and_is_not_taken_for_a_new_one(
    model, tokenizer, earlier, document, tmp_path
):
    saved = ppl.perplexity(
        model, [document], tokenizer=tokenizer, out=tmp_path, save_reference=True, **earlier
    )
    as_format_2(tmp_path, bos="auto")
    with pytest.raises(ppl.PplError, match="earlier version"):
        ppl.perplexity(model, [document], tokenizer=tokenizer, out=tmp_path)
    against = ppl.compare(tmp_path, model, [document])
    assert (against.other.nll, against.other.signature) == (pytest.approx(saved.nll), saved.signature)
    assert ppl.perplexity(model, [document], tokenizer=tokenizer).signature != saved.signature


def test_gemma_2s_softcap_is_applied_under_an_attention_kernel_that_skips_it():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Gemma2Config(
        vocab_size=320,
        num_hidden_layers=1,
        head_dim=8,
        attn_logit_softcapping=0.1,
        initializer_range=0.5,
        **sizes,
    )
    torch.manual_seed(0)
    model, ids = Gemma2ForCausalLM(config).eval(), tiny.tokenizer().encode(tiny.prose(20))
    model.config._attn_implementation = "eager"
    expected = loss(model, ids)
    model.config._attn_implementation = "sdpa"
    assert ppl.perplexity(model, [ids], bos="never").nll == expected
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("bow_correction", [False, True])
def test_words_after_the_first_are_scored_if_the_model_has_no_prefix_token(bow_correction):
    tokenizer, model = chats.tokenizer_with(), tiny.model(vocab_size=256)
    with pytest.warns(ppl.PplWarning, match="first word"):
        words = list(
            ppl.Scorer(model, tokenizer).words(["The cold river", "A b", "I"], bow_correction=bow_correction)
        )
    assert [(word.document, word.word) for word in words] == [(0, "cold"), (0, "river"), (1, "b")]
    ids = tokenizer.encode("The cold river")
    nll, space = tiny.plain_nll(model, ids), tiny.plain_logprobs(model, ids)[:, ids[3]]
    expected = -nll[2:7].sum() + bow_correction * (space[7] - space[2])
    assert words[0].logprob == pytest.approx(float(expected), abs=1e-4)


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
def test_a_warning_travels_into_every_form_of_the_result(tmp_path):
    page, tokenizer = "<b>A page on <open>.</b>", chats.tokenizer_with()
    scorer = chats.scorer_with()
    result = scorer.score(page, out=tmp_path / "run", html=tmp_path / "run.html")
    (warning,) = [each for each in result.warnings if "special tokens" in each]
    assert warning in json.loads((tmp_path / "run" / "result.json").read_text())["warnings"]
    assert scorer.score(page, out=tmp_path / "run").warnings == result.warnings
    assert warning not in scorer.score("A plain page.").warnings
    choices = scorer.choose({"prompt": page, "choices": [" a", " b"], "answer": 0})
    assert choices.to_dict()["warnings"] == [warning.replace("1", "2")]
    assert (
        warning in ppl.compare_runs(tmp_path / "run", tmp_path / "run", html=tmp_path / "pair.html").warnings
    )
    models = {"base": chats.MODEL, "other": tiny.model(1, context=1024, width=8)}
    board = ppl.leaderboard(models, page, tokenizer=tokenizer, html=tmp_path / "board.html")
    pages = [(tmp_path / f"{name}.html").read_text() for name in ("run", "pair", "board")]
    for form in (*pages, board.to_markdown(), board.to_csv(), str(board), json.dumps(board.to_dict())):
        assert "Texts that spell out special tokens" in form


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
def test_a_readers_warnings_reach_the_result_though_they_came_before_scoring(tmp_path):
    (tmp_path / "rows.csv").write_text("Reviews of 2024\nid,text\n1,the river\n2,a stone\n")
    (tmp_path / "note.txt").write_text("a cold light")
    with pytest.warns(ppl.PplWarning, match="beside tables") as at_once:
        source = ppl.read(tmp_path / "rows.csv", tmp_path / "note.txt")
    with pytest.warns(ppl.PplWarning, match="header is on line 2") as later:
        list(source.rows())
    shown = {str(each.message) for each in (*at_once, *later)}
    board = ppl.leaderboard({"a": chats.MODEL, "b": chats.MODEL}, source, tokenizer=chats.tokenizer_with())
    for result in (chats.scorer_with().score(source), board.base, board.comparisons[0]):
        assert shown <= set(result.warnings)
