"""Finds a field by its name, in any letter case, and names fields in messages."""

import json
from collections.abc import Iterable, Iterator, Sequence

from ppl.errors import BadRowError, option
from ppl.inputs.shapes import CHAT_FIELDS

_NAMES_SHOWN, _CHARACTERS_SHOWN = 12, 60


def folded(name: str) -> str:
    return name.strip().casefold()


def quoted(name: str) -> str:
    short = name if len(name) <= _CHARACTERS_SHOWN else name[:_CHARACTERS_SHOWN] + "…"
    return json.dumps(short, ensure_ascii=False).encode(errors="backslashreplace").decode()


def listed(names: Sequence[str]) -> str:
    shown = [quoted(name) for name in names[:_NAMES_SHOWN]]
    if len(names) > _NAMES_SHOWN:
        shown.append(f"{len(names) - _NAMES_SHOWN} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def find_field(wanted: str, names: Sequence[str]) -> str | None:
    """The name that matches exactly, or else the one that matches in another letter case."""
    found = [name for name in names if name == wanted] or [n for n in names if folded(n) == folded(wanted)]
    if len(found) > 1:
        raise BadRowError(f"the fields {listed(found)} could each be {quoted(wanted)}. Rename all but one.")
    return found[0] if found else None


def found_fields(wanted: Iterable[str], names: Sequence[str]) -> Iterator[str]:
    """Those of the wanted fields that there are, in their order."""
    return filter(None, (find_field(name, names) for name in wanted))


def required_field(wanted: str | None, names: Sequence[str], keyword: str) -> str | None:
    if wanted is None:
        return None
    if name := find_field(wanted, names):
        return name
    raise no_field(wanted, names, keyword)


def no_field(wanted: str, names: Sequence[str], keyword: str) -> BadRowError:
    if not names:
        return BadRowError(f"no field {quoted(wanted)}, nor any other.")
    has = "Its fields are" if len(names) > 1 else "Its only field is"
    remedy, known = f"choose one with {option(keyword)}", set(map(folded, names))
    if keyword == "field" and not known.isdisjoint(CHAT_FIELDS):
        remedy += f", or use {option('chat', True)}"
    elif keyword == "field" and "prompt" in known:
        remedy += f", and give it its prompt with {option('prompt_field', 'prompt')}"
    return BadRowError(f"no field {quoted(wanted)}. {has} {listed(names)}; {remedy}.")
