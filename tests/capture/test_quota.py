"""Which keys of a kernel are kept, and which of its integers count as seeds."""

import random

import pytest
import torch
from triton_support import write_module  # noqa: F401

from autotune.capture.quota import KeyQuota, SeedFinder
from autotune.launches.launch import Launch
from autotune.records import Shape
from autotune.tasks.triton_kernel import identify


def kept_of(sizes, most=None, weigh=lambda n: 4 * n):
    quota, kept = KeyQuota(most), []
    for n in sizes:
        if n in kept:
            quota.note_kept(Shape(n=n), weigh(n))
        elif quota.admit(Shape(n=n), weigh(n)):
            kept.append(n)
    assert quota.dropped_keys == len(set(sizes)) - len(kept)
    assert quota.dropped_launches == sum(n not in kept for n in sizes)
    return kept


def test_a_length_that_grows_gets_few_keys_and_they_reach_its_end():
    kept = kept_of([n for n in range(1, 5000) for _layer in range(3)])
    assert len(kept) < 64 and max(kept) > 5000 / 1.25
    assert len(kept_of(range(2000), weigh=lambda n: 4)) < 20
    assert len(kept_of(range(100, 200), most=100)) == 100


def test_a_servers_batch_sizes_are_all_kept():
    sizes = [1, 2, 4, *range(8, 257, 8), *range(272, 513, 16)]
    assert kept_of(sizes) == sizes


def test_a_heavy_key_is_kept_however_late_it_comes():
    light = random.Random(0).sample(range(100, 3000), 2000)
    kept = kept_of([*light, 50_000, *[5] * 5000])
    assert kept[-2:] == [50_000, 5] and len(kept) < 80


@pytest.mark.parametrize(
    ("body", "is_one"),
    [
        ("tl.store(dst + at, tl.rand(s, at), mask=at < n)", True),
        ("tl.store(dst + at, tl.where((at + s.to(tl.int64)) % 7 < 3, 1, 0), at < n)", True),
        ("tl.store(dst + at, value=scaled(at, s), mask=at < n)", True),
        ("pass", False),  # it may be in the key to stand for a size
        ("at += s", False),
        ("tl.store(dst + at, 0, at + 1 < s + n)", False),
        ("tl.store(dst + at, tl.where(at < s, 1, 0))", False),
        ("tl.store(dst, tl.load(src + scaled(at, s)))", False),
        ("tl.store(dst, fetched(src, s))", False),
        ("tl.store(dst, scaled(*(1, s)))", False),
        ("t = s * 2\n    for _ in range(t): pass", False),
        ("if s % 2: return", False),
        ("tl.store(dst, src.unknown(s))", False),
    ],
)
def test_only_an_integer_that_steers_nothing_may_be_a_seed(write_module, body, is_one):  # noqa: F811
    before = """
    @triton.jit
    def scaled(x, by):
        return x * by
    @triton.jit
    def fetched(x, at):
        return tl.load(x + at)
    """
    kernel = write_module("(lambda fn: fn)", before=before, parameters=", s", body=body).kernel
    assert identify(kernel).possible_seeds({"n": 5, "B": 16, "s": 7}) == ["s"] * is_one


@pytest.mark.parametrize(
    ("launches", "seeds"),
    [([(8, 1, 5), (8, 1, 6)], {"s"}), ([(8, 1, 5), (9, 1, 6)], set()), ([(8, 1, 5), (8, 1, 6), (8, 2, 7)], set())],
)
def test_a_seed_varies_while_shapes_and_grid_stay(write_module, launches, seeds):  # noqa: F811
    kernel, finder = write_module("(lambda fn: fn)", parameters=", s").kernel, SeedFinder(frozenset())
    for length, programs, s in launches:
        launch = Launch.of(kernel, (x := torch.ones(length), x, 8, 16, s), {"grid": (programs,)})
        finder.hear(launch, identify(kernel).key(launch.args, {}), ["s"])
    assert finder.seeds == seeds
