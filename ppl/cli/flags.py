"""The flags that commands share, in groups."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand, TyperOption

_input = partial(Option, rich_help_panel="Input", show_default=False)
_rule = partial(Option, rich_help_panel="Protocol", show_default=False)
_run = partial(Option, rich_help_panel="Model and machine", show_default=False)
output_flag = partial(Option, rich_help_panel="Output", show_default=False)

ByPosition = Annotated[bool, output_flag("--by-position", help="Give the loss by the length of context.")]


@dataclass(frozen=True)
class InputFlags:
    """Where the text comes from, and how its rows are read."""

    text: Annotated[list[str] | None, _input(help="Score this text. Repeat it for more documents.")] = None
    dataset: Annotated[str | None, _input(help="Stream a Hugging Face data set.")] = None
    subset: Annotated[str | None, _input(help="The data set's subset.")] = None
    split: Annotated[str | None, _input(help="The data set's split.")] = None
    format: Annotated[
        str | None, _input(help="text, jsonl, json, csv, tsv or parquet. Default: by suffix.")
    ] = None
    field: Annotated[str | None, _input(help="The column to score. Default: text, or the only one.")] = None
    id_field: Annotated[str | None, _input(help="The column that names each document.")] = None
    group_by: Annotated[
        list[str] | None, _input(help="Give a result for each value of this column, or of: file. Repeatable.")
    ] = None
    prompt_field: Annotated[str | None, _input(help="Score --field alone, given this column.")] = None
    prompt: Annotated[
        str | None, _input(help="Build the prompt from columns: '{instruction}\\n\\n{input}'.")
    ] = None
    chat: Annotated[bool, _input("--chat", help="Score the assistant's turns, under the chat template.")] = (
        False
    )
    last_turn: Annotated[bool, _input("--last-turn", help="Score only a chat's last assistant turn.")] = False
    lines: Annotated[bool, _input("--lines", help="Make each line of a text a document.")] = False
    join: Annotated[bool, _input("--join", help="Join all rows into one document, by two newlines.")] = False
    limit: Annotated[int | None, _input(help="Read only this many rows.")] = None
    encoding: Annotated[str | None, _input(help="The files' encoding. Default: UTF-8.")] = None
    quotes: Annotated[
        str | None,
        _input(help="In CSV and TSV: parse (quotes enclose cells; the default) or text (they do not)."),
    ] = None
    skip_bad_rows: Annotated[bool, _input("--skip-bad-rows", help="Count malformed rows and go on.")] = False


@dataclass(frozen=True)
class ScoringFlags:
    """The protocol, the model's loading and the machine: the options of a `Scorer`."""

    protocol: Annotated[str | None, _rule(help="sliding (the default), gptq, llama.cpp or lm-eval.")] = None
    window: Annotated[int | None, _rule(help="Tokens in a window. Default: the context, up to 2048.")] = None
    stride: Annotated[int | None, _rule(help="Tokens between windows. Default: half the window.")] = None
    bos: Annotated[str | None, _rule(help="The prefix token: auto, never, document or window.")] = None
    special_tokens: Annotated[
        str | None,
        _rule(help="Read a special token in the text as text, or parse it. Default: the protocol's."),
    ] = None
    tokenizer: Annotated[str | None, _run(help="A hub name or folder. Default: the model's own.")] = None
    chat_template: Annotated[str | None, _run(help="A Jinja file, in place of the tokenizer's template.")] = (
        None
    )
    revision: Annotated[str | None, _run(help="The model's branch, tag or commit.")] = None
    base_model: Annotated[str | None, _run(help="An adapter's base. Default: the one that it names.")] = None
    dtype: Annotated[
        str | None, _run(help="float32, float16 or bfloat16. Default: the checkpoint's; float32 on a CPU.")
    ] = None
    device: Annotated[str | None, _run(help="cpu, cuda, cuda:N or mps. Default: the best present.")] = None
    device_map: Annotated[str | None, _run(help="Spread the model with accelerate, as by: auto.")] = None
    backend: Annotated[str | None, _run(help="auto, triton or torch.")] = None
    batch_tokens: Annotated[int | None, _run(help="Tokens in a batch. Changes no figure.")] = None
    share_prefixes: Annotated[bool, _run(help="Read a shared beginning once. Changes no figure.")] = True
    trust_remote_code: Annotated[bool, _run("--trust-remote-code", help="Run the model's own code.")] = False
    distributed: Annotated[bool | None, _run(help="Share the work. Default: under torchrun.")] = None
    progress: Annotated[bool, output_flag(help="Show progress on standard error.")] = True


@dataclass(frozen=True)
class OutputFlags:
    """What the command prints and writes."""

    json: Annotated[bool, output_flag("--json", help="Print the result as JSON.")] = False
    out: Annotated[
        Path | None, output_flag(help="Save each document's figures here, and resume from here.")
    ] = None
    save_tokens: Annotated[
        bool, output_flag("--save-tokens", help="Save each token's figures in --out too.")
    ] = False
    html: Annotated[Path | None, output_flag(help="Write a page that shows the text, coloured.")] = None


class StrictCommand(TyperCommand):
    """Refuses two values for a flag that takes one, where typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parser = self.make_parser(ctx)
        flags = [it for it in self.params if isinstance(it, TyperOption) and not (it.multiple or it.is_flag)]
        for flag in flags:
            parser.add_option(obj=flag, opts=flag.opts, dest=flag.name, action="append")
        found, _, _ = parser.parse_args(list(args))
        for flag in flags:
            if len(values := dict.fromkeys(found.get(str(flag.name), ()))) > 1:
                shown = " and ".join(map(repr, values))
                ctx.fail(
                    f"{flag.opts[0]} takes one value, and was given {shown}. Give one, or run once for each."
                )
        return super().parse_args(ctx, args)


def given(flags: Any) -> dict[str, Any]:
    """The flags of a group that are not at their defaults."""
    values = {field.name: getattr(flags, field.name) for field in fields(flags)}
    return {field.name: values[field.name] for field in fields(flags) if values[field.name] != field.default}


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer a flag for each field of the command's dataclass parameters."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation for name, parameter in own.items() if is_dataclass(parameter.annotation)
    }
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]]
        )
    ]

    @wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
