"""The counts and digests of a corpus, file by file. They need no tokenizer.

A file's entry does not depend on the other files, so processes and runs can keep theirs apart and join them later.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from ppl.core.intervals import first_blocks
from ppl.core.signature import DIGEST_CHARACTERS
from ppl.errors import PplError
from ppl.inputs.fields import Roles, merge_roles
from ppl.inputs.groups import NO_GROUP

# A field of `group_by` and one of its values.
Group = tuple[str, ...]
WHOLE: Group = ()


@dataclass(slots=True)
class Tally:
    """What one file holds, or one group within it."""

    size: int = 0
    # The numbers that its documents take. A bad row keeps its number, and a packed row takes several.
    indices: int = 0
    kinds: tuple[str, ...] = ()
    # The digest of its documents. Empty ones change no score, so they are left out.
    text: str = ""
    # The rest is for whole files. `digest` also covers each document's index and id, which a run folder stores.
    name: str | None = None
    digest: str = ""
    rows: int = 0
    skipped_rows: int = 0
    omissions: dict[str, int] = field(default_factory=dict)
    # Each way in which its rows' fields were read.
    fields: list[Roles] = field(default_factory=list)


class Ledger:
    """A tally for each file that has been read, of the whole file and of each group in it."""

    def __init__(self, group_by: Iterable[str] = ()) -> None:
        # By the group, and then by the file's number.
        self.tallies: dict[Group, dict[int, Tally]] = {WHOLE: {}}
        self.values: dict[str, list[str]] = {name: [] for name in group_by}
        # Whether the other processes' tallies have been merged in.
        self.is_complete = False

    def enter(self, group: Group, file: int, tally: Tally) -> None:
        """Add a tally. If several processes read one file, all must have found the same."""
        if group not in self.tallies:
            name, value = group
            self.values[name].append(value)
        known = self.tallies.setdefault(group, {}).setdefault(file, tally)
        if (known.text, known.digest, known.indices) != (tally.text, tally.digest, tally.indices):
            raise different_texts_error(tally.name)

    def merge(self, other: "Ledger") -> None:
        for group, tallies in other.tallies.items():
            for file, tally in tallies.items():
                self.enter(group, file, tally)

    def files(self, group: Group = WHOLE) -> dict[int, Tally]:
        return dict(sorted(self.tallies.get(group, {}).items()))

    def count(self, name: str, group: Group = WHOLE) -> int:
        return sum(getattr(tally, name) for tally in self.tallies[group].values())

    def kinds(self, group: Group = WHOLE) -> set[str]:
        return {kind for tally in self.tallies[group].values() for kind in tally.kinds}

    def fields(self) -> dict[str, str]:
        # A tally that comes from JSON has lists for its pairs.
        return merge_roles(
            tuple((role, name) for role, name in roles)
            for tally in self.files().values()
            for roles in tally.fields
        )

    def text_digest(self, group: Group = WHOLE) -> str:
        """The digest in a signature: that of the only file with text, or else of each such file's digest in order."""
        return _combine([tally.text for tally in self.files(group).values() if tally.size])[
            :DIGEST_CHARACTERS
        ]

    @property
    def digest(self) -> str:
        return _combine([tally.digest for tally in self.files().values() if tally.rows])

    def firsts(self, name: str, group: Group = WHOLE) -> "Firsts":
        """Where each file's "indices", "rows" or "blocks" begin in the whole corpus."""
        files = self.files(group)
        if name == "blocks":
            return Firsts(files, first_blocks(tally.size for tally in files.values()))
        return Firsts(files, accumulate((getattr(tally, name) for tally in files.values()), initial=0))

    def warnings(self) -> list[str]:
        omissions = Counter[str]()
        for tally in self.files().values():
            omissions.update(tally.omissions)
        for name in (name for name, values in self.values.items() if values == [NO_GROUP]):
            count = self.count("indices", (name, NO_GROUP))
            omissions[f'Documents with no value in "{name}", which is all of them'] = count
        return [f"{omission}: {count:,}." for omission, count in omissions.items()]


class Firsts:
    """A number for each of some files. It is indexed by one file's number, or by an array of them."""

    def __init__(self, files: Iterable[int], firsts: Iterable[int]) -> None:
        self._files = np.fromiter(files, np.int64)
        self._firsts = np.fromiter(firsts, np.int64, len(self._files))

    def __call__(self, files: np.ndarray | int) -> np.ndarray:
        return self._firsts[np.searchsorted(self._files, files)]

    def find_files(self, numbers: np.ndarray) -> np.ndarray:
        """The file in which each of these numbers lies."""
        return self._files[np.searchsorted(self._firsts, numbers, side="right") - 1]


def different_texts_error(name: str | None = None) -> PplError:
    where = "" if name is None else f", as {name} shows"
    return PplError(
        f"The processes or jobs were given different texts or protocols{where}. "
        "Give each the whole input, and the work is shared out among them."
    )


def _combine(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest()
