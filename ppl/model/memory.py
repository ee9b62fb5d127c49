"""How much memory a process may still take, and whether a model is held whole or streamed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ppl.core.options import Options, parse_size
from ppl.errors import PplError, option
from ppl.model.placement import free_cached_memory, local_processes
from ppl.results.values import binary_units

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For versions 2 and 1: the folder, the files of the limit and the usage, and the prefix of the page cache's counts.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# The share of the spare memory that waiting batches may fill. Their size is an estimate, and heaps fragment.
_SWEEP_SHARE = 0.5
# With fewer tokens, a sweep would spend most of its time on reading and decoding weights.
LEAST_SWEEP_TOKENS = 4096
# A waiting token holds about this many hidden states: its embedding, its latest state, and what else its model keeps.
_WAITING_STATES = 4

_has_partner = ContextVar("has_partner", default=False)


@dataclass(frozen=True)
class Needs:
    """The bytes that a model takes on its device, with the activations of one batch."""

    whole: int
    streamed: int
    # The part of `streamed` that is for the smallest sweep.
    sweep: int
    # Why its layers cannot be streamed, as a clause.
    obstacle: str | None = None


def waiting_values(hidden_size: int, length: int) -> int:
    """How many values a token holds while it waits in an input of this length, with its row of an attention mask."""
    return _WAITING_STATES * hidden_size + length


@contextmanager
def leaving_room_for_partner() -> Iterator[None]:
    """A model that is loaded in this block leaves enough memory to stream another like it."""
    token = _has_partner.set(True)
    try:
        yield
    finally:
        _has_partner.reset(token)


def plan_memory(name: str, needs: Needs, options: Options, device: torch.device) -> int | None:
    """The bytes that a sweep's batches may hold, or None if the model is to be held whole."""
    if options.stream_layers and needs.obstacle:
        raise PplError(f'The layers of "{name}" cannot be streamed, since {needs.obstacle}.')
    obstacle = (
        f"{option('stream_layers', False)} is given" if options.stream_layers is False else needs.obstacle
    )
    if obstacle and options.max_memory is None:
        return None
    used, room = _measure(device, options)
    reserve = needs.streamed if _has_partner.get() else 0
    if not options.stream_layers and needs.whole + reserve <= room:
        return None
    if not obstacle and needs.streamed <= room:
        spare = room - needs.streamed
        return needs.sweep + int(_SWEEP_SHARE * (max(spare - reserve, 0) / 2 if reserve else spare))
    if not options.stream_layers and needs.whole <= room:
        return None
    least, way = (
        (needs.whole, f"whole, since {obstacle}") if obstacle else (needs.streamed, "one layer at a time")
    )
    limit = "is free" if options.max_memory is None else f"is free within {option('max_memory')}"
    raise PplError(
        f'"{name}" needs {binary_units(least)} on {device} to be scored {way}, and {binary_units(max(room, 0))} '
        f"{limit}. With what this process holds already, that is {binary_units(least + used)}. Give it that much, "
        f"or use a 16-bit {option('dtype')}, a smaller {option('window')} or smaller {option('batch_tokens')}."
    )


def _measure(device: torch.device, options: Options) -> tuple[int, int]:
    """The bytes that this process holds on the device, and those that it may still take."""
    if device.type == "cuda":
        free_cached_memory()
        used, free = torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)[0]
    else:
        used, free = (
            psutil.Process().memory_info().rss,
            min([psutil.virtual_memory().available, *_cgroup_rooms()]),
        )
        free //= local_processes() if options.distributed else 1
    return used, free if options.max_memory is None else min(free, parse_size(options.max_memory) - used)


def _cgroup_rooms() -> Iterator[int]:
    """What each cgroup around this process has left. psutil sees only the whole machine."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        root, limit, usage, prefix = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / root / each for each in (own, *own.parents)):
            # A container sees only some of these folders, and one without a limit says "max".
            with suppress(OSError, ValueError):
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache
