from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin_pipe.compute.families import load_family
from deltafin_pipe.planning.shares import divide
from deltafin_pipe.readers.store.layer_file import TRUNK
from deltafin_pipe.readers.store.manifest import WHOLE, Member, Plan
from deltafin_pipe.stores.striping import stripe_layer
from deltafin_pipe.util.units import PAGE
from support.configs import GRANITE
from support.stores import RATES

SIZES = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32}


def layout_of(**sizes):
    return load_family(GRANITE | sizes).layout


def plan_of(rates, copies=1, **options):
    shares = divide(rates, [1] * len(rates), copies)
    members = (Member(str(n), "", 0, share) for n, share in enumerate(shares))
    return Plan(tuple(members), copies, **options)


def expert_pieces(file):
    return file.pieces[file.pieces[:, 0] != TRUNK]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_each_layer_of_3_mb_experts_follows_the_rates(count):
    layout, rates = layout_of(**SIZES), RATES[:count]
    for layer in layout.experts.layers:
        files = stripe_layer(layout, plan_of(rates), "m", layer)
        for file, rate in zip(files, rates, strict=True):
            pieces = expert_pieces(file)
            share = (pieces[:, 3] - pieces[:, 2]).sum() / (32 * layout.expert_bytes)
            assert share == pytest.approx(rate / sum(rates), rel=0.002)
            assert set(pieces[:, 0]) == set(range(32))
        assert sum(len(expert_pieces(file)) for file in files) <= 32 * (count + 1)


def test_whole_experts_are_dealt_by_the_rates():
    layout = layout_of(**SIZES)
    files = stripe_layer(layout, plan_of(RATES, whole_experts=True), "m", 1)
    held = [set(expert_pieces(file)[:, 0]) for file in files]
    assert sorted(expert for experts in held for expert in experts) == list(range(32))
    for experts, rate in zip(held, RATES, strict=True):
        assert abs(len(experts) - 32 * rate / sum(RATES)) < 1


def test_trunk_tensors_are_striped_along_their_length():
    layout = layout_of(**SIZES, vocab_size=20000)
    for file in stripe_layer(layout, plan_of(RATES), "m", None):
        starts = [start for _, run, start, _ in file.pieces.tolist() if run == 0]
        assert {start // layout.expert_bytes for start in starts} >= set(range(13))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rates=st.lists(st.floats(1e6, 2e10), min_size=1, max_size=6),
    copies=st.integers(1, 6),
    width=st.integers(1, 40),
    whole=st.booleans(),
)
def test_every_page_is_on_as_many_drives_as_there_are_copies(rates, copies, width, whole):
    copies, layout = min(copies, len(rates)), layout_of(intermediate_size=32 * width)
    files = stripe_layer(layout, plan_of(rates, copies, whole_experts=whole), "m", 2)
    holders = Counter()
    for file in files:
        rows = file.pieces.tolist()
        assert rows == sorted(rows)
        pages = [(e, run, at) for e, run, start, stop in rows for at in range(start, stop, PAGE)]
        assert len(set(pages)) == len(pages)
        holders.update(pages)
    spans = [*layout.layer_ranges(2), *(r for r in layout.trunk_ranges() if r[1].layer == 2)]
    assert len(holders) == sum(-(-span.size // PAGE) for _, span in spans)
    assert set(holders.values()) == {copies}


def test_what_a_full_drive_cannot_take_goes_to_the_others_by_speed():
    shares = divide([300, 200, 100], [0.1, 1, 1], 1)
    assert sum(shares) == WHOLE
    assert [share / WHOLE for share in shares] == pytest.approx([0.1, 0.6, 0.3], abs=1e-5)
    assert divide([1, 1], [5, 0.9], 2) is None
