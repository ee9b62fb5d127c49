"""The flags that verbs share, and how typer is given a flag for each declared option."""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from ppl.core.options import Flag, Options, model_flag, output_flag
from ppl.errors import naming_flags
from ppl.report.outputs import reserve_standard_output

MODEL_HELP = "A hub name, a folder, a PEFT adapter or a GGUF file"
Model = Annotated[str, Argument(help=f"{MODEL_HELP}.")]
Files = Annotated[list[str] | None, Argument(help="Files, folders or patterns; - is standard input.")]
Json = Annotated[bool, output_flag("Print the result as JSON.")]
# Every verb's output has these names, whether it is a file or a folder.
out_flag = partial(output_flag, aliases=("--output", "-o"))
input_flag = partial(Flag, section="Input")
# Where the command's default is not Python's. Under torchrun, None turns into True.
_COMMAND_DEFAULTS = {"progress": True, "distributed": None}

_Text = str | None
_Verb = Callable[..., None]


@dataclass(frozen=True)
class InputFlags:
    """The flags that say where the text comes from, and how its rows are read. Most are keywords of `read`."""

    text: Annotated[list[str] | None, input_flag("Score this text. Repeat it for more documents.")] = None
    dataset: Annotated[_Text, input_flag("Stream a Hugging Face data set.")] = None
    subset: Annotated[_Text, input_flag("The data set's subset.")] = None
    split: Annotated[_Text, input_flag("The data set's split.")] = None
    format: Annotated[
        _Text, input_flag("text, jsonl, json, csv, tsv, parquet or tokens. Default: by suffix.")
    ] = None
    token_dtype: Annotated[_Text, input_flag("uint16 or uint32, for a token file with no header.")] = None
    field: Annotated[_Text, input_flag("The column to score. Default: text, or the only one.")] = None
    id_field: Annotated[_Text, input_flag("The column that names each document.")] = None
    group_by: Annotated[
        list[str] | None, input_flag("Give a result for each value of this column, or of: file. Repeatable.")
    ] = None
    prompt_field: Annotated[_Text, input_flag("The column with a prompt, which is not scored.")] = None
    prompt: Annotated[_Text, input_flag(r"Build the prompt from columns: '{task}\n\n{input}'.")] = None
    separator: Annotated[
        _Text, input_flag("Put this between a prompt and its completion, choice or next word.")
    ] = None
    chat: Annotated[bool, input_flag("Score the assistant's turns, under the chat template.")] = False
    last_turn: Annotated[bool, input_flag("Score only a chat's last assistant turn.")] = False
    lines: Annotated[bool, input_flag("Make each line of a text a document.")] = False
    join: Annotated[bool, input_flag("Join all rows into one document, by two newlines.")] = False
    limit: Annotated[int | None, input_flag("Read only this many rows.")] = None
    encoding: Annotated[_Text, input_flag("The files' encoding. Default: UTF-8.")] = None
    quotes: Annotated[
        _Text, input_flag("In CSV and TSV: parse (quotes enclose cells; the default) or text (they do not).")
    ] = None
    skip_bad_rows: Annotated[bool, input_flag("Count malformed rows and go on.")] = False
    shard: Annotated[_Text, input_flag("Score only part I of N, from 0, for `ppl merge`.", metavar="I/N")] = (
        None
    )


def _derive_flags() -> Iterator[tuple[str, Any, Any]]:
    """The name, annotation and default of a flag for each field of `Options`."""
    for option in fields(Options):
        hint, flag = get_args(option.type)
        # Python takes objects too, such as a live model or a mapping. The command takes their names.
        kind = next((kind for kind in (bool, int, float) if kind in (hint, *get_args(hint))), str)
        # An unset flag is None, since a saved reference's settings come before the defaults.
        default = _COMMAND_DEFAULTS.get(option.name, option.default if kind is bool else None)
        yield option.name, Annotated[kind | None, flag], default


_OptionFlags: Any = make_dataclass("_OptionFlags", _derive_flags(), frozen=True)


@dataclass(frozen=True)
class ScoringFlags(_OptionFlags):
    """The keywords of a `Scorer`: its options, and its tokenizer."""

    tokenizer: Annotated[_Text, model_flag("A hub name or folder. Default: the model's own.")] = None


@dataclass(frozen=True)
class OutputFlags:
    """The flags that say what a verb prints and writes."""

    json: Json = False
    out: Annotated[Path | None, out_flag("Save the scores in this folder, and resume from it.")] = None
    html: Annotated[Path | None, output_flag("Write the result as an HTML page too.")] = None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.out, self.html) if path]

    @property
    def keywords(self) -> dict[str, Any]:
        """The flags that are keywords in Python too."""
        return {name: value for name, value in vars(self).items() if name != "json"}


@dataclass(frozen=True)
class RunFlags(OutputFlags):
    """The output flags of `score` and `compare`."""

    save_tokens: Annotated[bool, output_flag("Save each token's scores in --out too.")] = False
    by_position: Annotated[bool, output_flag("Give the loss by the length of context.")] = False


class StrictCommand(TyperCommand):
    """A command that refuses two values for a flag that takes one, where typer would keep the last."""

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


def get_given(flags: Any) -> dict[str, Any]:
    """The flags of a group that are not at their defaults."""
    return {it.name: value for it in fields(flags) if (value := getattr(flags, it.name)) != it.default}


def make_command(verb: _Verb, refused: Collection[str] = ()) -> _Verb:
    """A verb as typer takes it, with a flag for each field of its dataclass parameters.

    The `refused` flags are left out of its help. They are still parsed, so that an error can give the remedy.
    """
    own = inspect.signature(verb).parameters
    groups: dict[str, Any] = {name: it.annotation for name, it in own.items() if is_dataclass(it.annotation)}
    parameters = [
        _adapt_parameter(each, is_hidden=each.name in refused)
        for name in own
        for each in (inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]])
    ]

    @wraps(verb)
    def command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        with reserve_standard_output(), naming_flags():
            verb(**values)

    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _adapt_parameter(parameter: inspect.Parameter, is_hidden: bool) -> inspect.Parameter:
    """The parameter, with typer's `Option` in place of a `Flag`."""
    kind, about = get_args(parameter.annotation)
    if isinstance(about, Flag):
        name = parameter.name.replace("_", "-")
        # A switch that is off by default needs no --no-... form.
        is_negatable = bool in (kind, *get_args(kind)) and parameter.default is not False
        about = Option(
            f"--{name}/--no-{name}" if is_negatable else f"--{name}",
            *about.aliases,
            help=about.help,
            rich_help_panel=about.section,
            metavar=about.metavar,
            show_default=False,
            hidden=is_hidden,
        )
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=Annotated[kind, about])
