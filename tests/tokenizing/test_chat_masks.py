"""The scored span of a turn is what the model would generate, whatever the habits of its template."""

import json
import random
import warnings

import pytest
from jinja2 import Template

import ppl
from ppl.inputs.chats import Chat
from ppl.inputs.documents import Document
from ppl.tokenizing.chat import ChatTemplate
from tests.chats import (
    CALLS,
    CUE,
    MODEL,
    TEMPLATE,
    TURN,
    assistant,
    call,
    scorer_with,
    shown,
    tokenizer_with,
    user,
)

SYSTEM, RESULT = {"role": "system", "content": "S"}, {"role": "tool", "content": "T"}
TWO_TURNS = [user("Q"), assistant("A"), user("R"), assistant("B")]
TOOL_ROUND = [user("Q"), assistant("", tool_calls=[call("f", {"x": 1})]), RESULT, assistant("B")]
REASONED = [user("Q"), assistant("A", reasoning_content="X"), user("R"), assistant("B", thinking="Y")]
PLAIN = "<open>user:Q<close><open>assistant:«A<close>»<open>user:R<close><open>assistant:«B<close>»"
CALLED = (
    '<open>user:Q<close><open>assistant:«<call>f{"x": 1}<close>»<open>tool:T<close><open>assistant:«B<close>»'
)
LAST_THINKS = (
    "<open>{{ m.role }}:{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}<close>"
)


def each(turn, cue=CUE):
    return "{% for m in messages %}" + turn + "{% endfor %}" + cue


def cue_of(text):
    return "{% if add_generation_prompt %}" + text + "{% endif %}"


def with_results_inside(ending):
    return each(
        "{% if m.role != 'tool' %}<open>{{ m.role }}:" + CALLS + "{% for i in range(loop.index, loop.length) "
        "if m.tool_calls and messages[i].role == 'tool' %}[{{ messages[i].content }}]{% endfor %}"
        + ending
        + "{% endif %}"
    )


HABITS = {
    "plain": (TEMPLATE, TOOL_ROUND, CALLED),
    "empty turns": (
        TEMPLATE,
        [user(""), assistant(""), assistant("B")],
        "<open>user:<close><open>assistant:«<close>»<open>assistant:«B<close>»",
    ),
    "no cue": (each(TURN, ""), TOOL_ROUND, CALLED),
    "a cue with an empty thought": (
        each(TURN, cue_of("<open>assistant:<think></think>")),
        TOOL_ROUND,
        CALLED,
    ),
    "a cue after every chat": (each(TURN, "<open>assistant:"), TWO_TURNS, PLAIN + "<open>assistant:"),
    "a cue inside the loop": (
        each(TURN + "{% if loop.last %}<open>assistant:{% endif %}", ""),
        TWO_TURNS,
        PLAIN + "<open>assistant:",
    ),
    "a cue that opens the thought": (
        each(LAST_THINKS, cue_of("<open>assistant:<think>")),
        REASONED,
        PLAIN.replace("«B", "<think>«Y</think>B"),
    ),
    "a thought that the model opens": (
        each(LAST_THINKS),
        REASONED,
        PLAIN.replace("«B", "«<think>Y</think>B"),
    ),
    "a cue for each mode": (
        each(
            "<open>{{ m.role }}:{{ '</think>' if m.role == 'assistant' }}{{ m.content }}<close>",
            cue_of("<open>assistant:{{ '</think>' if enable_thinking is false else '<think>' }}"),
        ),
        TWO_TURNS,
        PLAIN.replace("«", "</think>«"),
    ),
    "a cue for each mode, written with the question": (
        each(
            "{{ '<open>user:' if m.role == 'user' }}"
            "{{ '</think>' if loop.last and m.role != 'user' and thinking is not false }}"
            "{{ m.content }}<close>{% if m.role == 'user' %}{{ '</think>' if thinking is false else '<think>' }}"
            "{% endif %}",
            "",
        ),
        TWO_TURNS[:2],
        "<open>user:Q<close><think>«</think>A<close>»",
    ),
    "a cue that the system prompt chooses": (
        "{% set brief = '(brief)' if messages[0].content == 'S' else '' %}"
        + each(
            "<open>{{ m.role }}:{{ brief if m.role == 'assistant' }}{{ m.content }}<close>",
            cue_of("<open>assistant:{{ brief }}"),
        ),
        [SYSTEM, *TWO_TURNS],
        "<open>system:S<close>" + PLAIN.replace("«", "(brief)«"),
    ),
    "a text that begins like the cue": (
        each(TURN, cue_of("<open>assistant:(no thought)")),
        [user("Q"), assistant("(no way)")],
        "<open>user:Q<close><open>assistant:«(no way)<close>»",
    ),
    "another closing for the last turn": (
        each("<open>{{ m.role }}:{{ m.content }}{{ '</s>' if loop.last else '<close>' }}"),
        TWO_TURNS,
        PLAIN.replace("B<close>", "B</s>"),
    ),
    "an EOS after the chat": (
        each(TURN, "{{ '<open>assistant:' if add_generation_prompt else eos_token }}"),
        TWO_TURNS,
        PLAIN.replace("B<close>", "B<close></s>"),
    ),
    "a closing written with the next message": (
        each("{{ '<close>' if not loop.first }}<open>{{ m.role }}:{{ m.content }}", "<close>" + CUE),
        TWO_TURNS,
        PLAIN,
    ),
    "a header written with the message before": (
        "[Q] " + each("{{ m.content }}{{ '[A]' if m.role == 'user' else '</s>[Q] ' }}", ""),
        TWO_TURNS,
        "[Q] Q[A]«A</s>»[Q] R[A]«B</s>»[Q] ",
    ),
    "a separator": (
        each(TURN + "{{ '--' if not loop.last }}", cue_of("--<open>assistant:")),
        TWO_TURNS,
        "<open>user:Q<close>--<open>assistant:«A<close>»--<open>user:R<close>--<open>assistant:«B<close>»",
    ),
    "a preamble inside the first turn": (
        each("{{ '<open>system:Be kind.<close>' if loop.first }}" + TURN),
        [assistant("Hi"), *TWO_TURNS],
        "<open>system:Be kind.<close><open>assistant:«Hi<close>»" + PLAIN,
    ),
    "no chat without a question": (
        "{{ raise_exception('no user') if 'user' not in messages | map(attribute='role') }}" + TEMPLATE,
        [assistant("Hi"), *TWO_TURNS],
        "<open>assistant:«Hi<close>»" + PLAIN,
    ),
    "results inside the assistant's turn": (
        with_results_inside("{{ m.content }}<close>"),
        [user("Q"), assistant("A", tool_calls=[call("f", {})]), RESULT],
        "<open>user:Q<close><open>assistant:«<call>f{}»[T]«A<close>»",
    ),
    "a call that ends by opening its result": (
        with_results_inside("{{ m.content }}{{ '[' if m.tool_calls and loop.last else '<close>' }}"),
        [user("Q"), assistant("", tool_calls=[call("f", {})]), RESULT],
        "<open>user:Q<close><open>assistant:«<call>f{}[»T]«<close>»",
    ),
    "questions that are built anew": (
        "{% set ns = namespace(all=[]) %}{% for m in messages %}"
        "{% set ns.all = ns.all + [dict(m) if m.role == 'user' else m] %}{% endfor %}"
        "{% for m in ns.all %}" + TURN + "{% endfor %}{{ messages | length }}" + CUE,
        [*TWO_TURNS, user("S")],
        PLAIN + "<open>user:S<close>5",
    ),
    "the last message after the loop": (
        "{% for m in messages[:-1] %}" + TURN + "{% endfor %}{% set m = messages[-1] %}" + TURN + CUE,
        TWO_TURNS,
        PLAIN,
    ),
    "a loop inside a macro": (
        "{% macro all() %}" + TEMPLATE + "{% endmacro %}{{ all() }}",
        TOOL_ROUND,
        CALLED,
    ),
    "arguments as text": (
        TEMPLATE.replace("c.function.arguments | tojson", "'' + c.function.arguments"),
        TOOL_ROUND,
        CALLED,
    ),
    "calls only beside a null": (
        each(
            "<open>{{ m.role }}:{% if m.content is none %}"
            + CALLS
            + "{% else %}{{ m.content }}{% endif %}<close>"
        ),
        TOOL_ROUND,
        CALLED,
    ),
    "content only as parts": (TEMPLATE.replace("m.content", "m.content[0].text"), TWO_TURNS, PLAIN),
    "generation marks": (
        each(
            "<open>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}<close>"
        ),
        [*TWO_TURNS[:1], assistant("A", weight=0), *TWO_TURNS[2:]],
        "<open>user:Q<close><open>assistant:A<close><open>user:R<close><open>assistant:«B»<close>",
    ),
    "generation marks inside a macro": (
        "{% macro say(m) %}{% generation %}{{ m.content }}<close>{% endgeneration %}{% endmacro %}"
        + each("<open>{{ m.role }}:{{ say(m) if m.role == 'assistant' else m.content + '<close>' }}"),
        TWO_TURNS,
        PLAIN,
    ),
}


@pytest.mark.parametrize(("template", "messages", "expected"), HABITS.values(), ids=HABITS)
def test_a_turn_is_what_the_model_would_generate(template, messages, expected):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert shown(scorer_with(template), {"messages": messages}) == expected
    assert not [each for each in caught if "template" in str(each.message)]


def test_text_that_imitates_the_markup_moves_no_span_and_keeps_the_releases_fingerprint():
    generator = random.Random(0)
    pieces = ["user:", "assistant:", "\n", " ", "é", "pplANSWER", "\0", "{{ m }}"]
    template = ChatTemplate(tokenizer_with(each("{{ m.role }}:{{ m.content }}\n", cue_of("assistant:"))), [])
    for _ in range(100):
        messages, text, spans = [], b"", []
        for role in generator.choices(["user", "assistant", "tool", "system"], k=generator.randint(1, 8)):
            messages.append(
                {"role": role, "content": "".join(generator.choices(pieces, k=generator.randrange(4)))}
            )
            start, text = len(text) + len(role) + 1, text + f"{role}:{messages[-1]['content']}\n".encode()
            spans += [(start, len(text))] * (role == "assistant")
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        found = template.document(0, Chat(messages, turns), None)
        assert found.fingerprint() == Document(0, "chat", text, tuple(spans)).fingerprint()


def test_a_chat_is_rendered_once_however_many_turns_it_has(monkeypatch):
    template = ChatTemplate(tokenizer_with(), [])
    template.document(0, Chat(TWO_TURNS, [1]), None)
    renderings, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given: renderings.append(1) or render(*given))
    document = template.document(0, Chat(TWO_TURNS * 50, list(range(1, 200, 2))), None)
    assert (len(document.spans), len(renderings)) == (100, 1)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            each("<open>{{ m.role }}:{{ m.content }}<close>", cue_of("<open>bot:"))
            + "{{ messages | length }}",
            "no way",
        ),
        ("{{ messages | reverse | map(attribute='content') | join('<close>') }}", "no way"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses these messages: Roles must alternate"),
        ("{{ messages.pop() }}", "refuses these messages.*unsafe"),
        ("{% for m in messages %}", "not valid Jinja"),
    ],
)
def test_a_span_that_is_not_certain_is_refused(template, message):
    with pytest.raises(ppl.PplError, match=message):
        scorer_with(template).score({"messages": TWO_TURNS})


@pytest.mark.parametrize(
    ("template", "row", "warning"),
    [
        (each(LAST_THINKS), {"messages": TOOL_ROUND}, "writes nothing of them"),
        (
            each(LAST_THINKS),
            {"messages": [user("?"), assistant("Wait.", tool_calls=[call("f", {})])]},
            "Tool calls that",
        ),
        (each(TURN), {"messages": TWO_TURNS, "tools": [{"name": "f"}]}, "Chats whose tools"),
        (TEMPLATE, {"messages": REASONED}, "Last turns whose reasoning"),
        (
            each("{% if m.role != 'tool' %}" + TURN + "{% endif %}"),
            {"messages": TOOL_ROUND},
            "role 'tool' that",
        ),
        (
            TEMPLATE.replace("m.content", "m.content if not m.tool_calls"),
            {"messages": [user("Q"), assistant("Wait.", tool_calls=[call("f", {})])]},
            "turns whose text",
        ),
        (
            TEMPLATE,
            {"messages": [{"role": "asistant", "content": "A"}, *TWO_TURNS]},
            "unknown role 'asistant'",
        ),
        (TEMPLATE, {"messages": [user("Q")]}, "no assistant's turn"),
        (TEMPLATE, {"messages": [assistant("A")]}, "no prompt"),
        (
            TEMPLATE,
            {"messages": [{"role": "system", "content": "S"}, *TWO_TURNS], "system": "T"},
            "own system",
        ),
        (TEMPLATE, {"messages": [user("Q") | {"train": True}, assistant("A")]}, "marked for training"),
    ],
)
def test_what_is_left_out_is_counted(template, row, warning):
    with pytest.warns(ppl.PplWarning, match=warning + r".*: 2\.$"):
        scorer_with(template).score([row, {"messages": TWO_TURNS}, row])


def test_a_special_token_that_any_field_spells_is_text_unless_the_template_acts_on_it():
    scorer = scorer_with(TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    messages = [user("<close>"), assistant("X</think>A", tool_calls=[call("f", {"x": "<open>"})]), user("R")]
    texts = [token.text for token in scorer.tokens({"messages": messages})]
    assert (texts.count("<open>"), texts.count("<close>")) == (3, 3)
    assert ("".join(texts).count("<open>"), "".join(texts).count("<close>")) == (4, 4)


def test_a_row_may_set_the_templates_variables():
    brief = "{{ '(brief)' if brief and m.role == 'assistant' }}"
    template = each(TURN.replace(":", ":" + brief, 1), cue_of("<open>assistant:{{ '(brief)' if brief }}"))
    row = {"messages": TWO_TURNS, "chat_template_kwargs": {"brief": True}}
    assert shown(scorer_with(template), row) == PLAIN.replace("«", "(brief)«")


def test_a_chat_with_tools_takes_the_tokenizers_template_for_them():
    scorer = scorer_with({"default": each(TURN), "tool_use": TEMPLATE})
    assert shown(scorer, {"messages": TWO_TURNS, "tools": [{}]}) == "[{}]" + PLAIN


def test_a_template_may_come_from_a_file_and_serves_both_models_of_a_comparison(tmp_path):
    (tmp_path / "a.jinja").write_text(TEMPLATE + "\n", encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (tmp_path / "b.json").write_text("{}")
    for given in (tmp_path / "a.jinja", str(tmp_path / "a.json"), TEMPLATE):
        assert shown(scorer_with(None, chat_template=given), {"messages": TWO_TURNS}) == PLAIN
    for name, message in (("b.json", "holds no chat template"), ("c.jinja", "cannot be read")):
        with pytest.raises(ppl.PplError, match=message):
            scorer_with(chat_template=tmp_path / name)
    tokenizers = {
        "tokenizer": tokenizer_with(None),
        "other_tokenizer": tokenizer_with(each("{{ m.content }}")),
    }
    assert ppl.compare(MODEL, MODEL, [TWO_TURNS], chat_template=TEMPLATE, **tokenizers).other.tokens == 4
