"""Compare two results or comparisons, figure by figure."""

import pytest


def flat(figures, at=()):
    if isinstance(figures, dict | list):
        items = figures.items() if isinstance(figures, dict) else enumerate(figures)
        # A run's warnings are not repeated in its groups, and bare texts have no fields.
        items = [(name, item) for name, item in items if name not in ("warnings", "fields")]
        return {key: leaf for name, item in items for key, leaf in flat(item, (*at, name)).items()}
    return {at: figures}


def assert_same(found, expected):
    assert flat(found.to_dict()) == {
        name: pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
        for name, value in flat(expected.to_dict()).items()
    }
