"""Memoisation by the content of the arguments."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

from gibleed.cohort.columns import ColumnSchema
from gibleed.io.cache import ResultCache, compute_fingerprint, memoize, use_cache


@dataclass(frozen=True)
class Pair:
    first: object
    second: object


def build_distinct_values():
    return [
        *(None, 1, 1.0, True, "1", "None", "a,b", ["a", "b"], [["a"], "b"], {"a", "b"}, {"a": "b"}, {"b": "a"}),
        *(np.zeros(2), np.zeros((2, 1)), np.zeros(2, dtype=np.int64), np.array([0, np.nan])),
        *(pl.Series(cells) for cells in (["a", None], ["a", ""], [None, "a"], [1, 2], [1.0, 2.0], ["1", "2"])),
        *(Pair(1, 2), Pair(2, 1), Pair(1, np.ones(1))),
        *(ColumnSchema(header="Hb", kind="number", missing=missing) for missing in ([], ["0"])),
    ]


def test_fingerprint_is_equal_exactly_for_equal_content():
    fingerprints = list(map(compute_fingerprint, build_distinct_values()))

    assert len(set(fingerprints)) == len(fingerprints)
    assert list(map(compute_fingerprint, build_distinct_values())) == fingerprints


def test_fingerprint_follows_array_that_can_change():
    array = np.zeros(3)
    view = array[:]
    view.setflags(write=False)
    fingerprints = {compute_fingerprint(array), compute_fingerprint(view)}

    array[0] = 1

    assert fingerprints.isdisjoint({compute_fingerprint(array), compute_fingerprint(view)})


def test_fingerprint_rejects_object_of_unknown_content():
    with pytest.raises(TypeError, match="bytearray"):
        compute_fingerprint(bytearray())


def test_cache_evicts_unused_results_and_keeps_dependencies_of_used_ones():
    computed_names = []
    read_name = memoize(computed_names.append)
    describe_name = memoize(lambda name, _: read_name(name))
    cache = ResultCache()

    with use_cache(cache):
        describe_name("unused", 0)
        for _ in range(10):
            describe_name("used", 0)
            cache.evict_unused()
        describe_name("used", 1)
        describe_name("unused", 1)
    read_name("used")

    assert computed_names == ["unused", "used", "unused", "used"]
