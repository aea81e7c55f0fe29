"""Seeded property tests of the codec, the merge and the histograms."""

import contextlib
import math
import re

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layerwatch._kernels.cpu import NumbaKernel
from layerwatch_proto import codec, histogram, limits, messages
from layerwatch_proto.columns import from_columns, to_columns
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.merge import merge
from layerwatch_proto.parts import PART, Parts
from tests.support.reference import as_parts, assert_matches, public_fields, reference
from tests.support.training import ROOT

values = st.floats(-1e150, 1e150) | st.sampled_from([0.0, math.nan, math.inf, -math.inf])
pieces = st.lists(st.lists(values, min_size=1, max_size=6), min_size=1, max_size=6)
names = st.text(max_size=20)
counts = st.integers(0, limits.LARGEST_COUNT)
STREAM = "a-stream"


def measured(groups):
    kernel = NumbaKernel()
    for group in groups:
        kernel.scan(torch.tensor(group, dtype=torch.float64))
    rows = as_parts(kernel.collect().to_rows()).rows
    owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    rows["buckets"], buckets = histogram.from_samples(np.concatenate(groups), owners, len(groups))
    return Parts(rows, buckets)


def whole(parts):
    return merge(parts, np.array([0]))


@given(pieces, st.sampled_from([1, 1e-150, 1e150]))
def test_merged_parts_describe_all_their_values(groups, scale):
    groups = [
        [value * scale if abs(value) > 1e-100 else 0.0 for value in group] for group in groups
    ]
    expected = reference(torch.tensor(np.concatenate(groups)))
    assert_matches(public_fields(whole(measured(groups))), expected)


@given(pieces, st.randoms(use_true_random=False))
def test_merging_does_not_depend_on_order_or_grouping(groups, random):
    parts = measured(groups)
    shuffled = parts.take(np.array(random.sample(range(len(parts)), len(parts))))
    in_stages = whole(merge(shuffled, np.arange(0, len(parts), 2)))
    at_once = measured([np.concatenate(groups)])
    assert_matches(public_fields(in_stages), public_fields(whole(parts)), tolerance=1e-9)
    assert in_stages.buckets.tolist() == at_once.buckets.tolist()


def test_a_large_offset_cancels_in_a_merge():
    groups = [[1e15 + step, 1e15 + step + 2] for step in range(50)]
    assert_matches(
        public_fields(whole(measured(groups))), reference(torch.tensor(np.array(groups)))
    )


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_each_value_lies_in_its_bucket(drawn):
    ordered = np.sort(drawn)
    keys = histogram.bucket_keys(ordered)
    lower, upper = histogram.bucket_edges(keys)
    assert ((lower <= ordered) & (ordered <= upper)).all()
    assert np.isfinite([lower, upper]).all()
    assert (np.diff(keys) >= 0).all()
    assert ((keys == 0) == (ordered == 0)).all()
    normal = np.abs(ordered) > 1e-300
    assert ((upper - lower)[normal] <= np.abs(ordered[normal]) / 4).all()


@given(pieces)
def test_columns_round_trip(groups):
    parts = measured(groups)
    again = from_columns(to_columns(parts))
    assert (again.rows.tolist(), again.buckets.tolist()) == (
        parts.rows.tolist(),
        parts.buckets.tolist(),
    )


series = st.builds(
    messages.Series, st.just("eval"), names, st.sampled_from(messages.RECORD_KINDS), names
)
layers = st.builds(messages.LayerInfo, names, names, counts, order=st.none() | counts)
client_messages = st.one_of(
    st.builds(messages.Hello, st.just(STREAM), st.just("run"), names, tags=st.lists(names)),
    st.builds(messages.Declare, st.just(STREAM), counts, st.lists(series)),
    st.builds(
        messages.Batch,
        st.just(STREAM),
        st.integers(1, 99),
        pieces.map(measured).map(to_columns),
        st.lists(layers),
        st.lists(st.builds(messages.Gap, names, counts, counts, counts)),
    ),
)
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | names
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(names, inner),
    max_leaves=6,
)


@given(client_messages)
def test_messages_round_trip(message):
    assert codec.decode_from_client(codec.encode(message)) == message


def is_accepted_whole_or_refused(frame):
    with contextlib.suppress(ProtocolError):
        message = codec.decode_from_client(frame)
        parts = from_columns(getattr(message, "parts", {}))
        assert np.isfinite(parts.rows["mean"]).all()
        assert codec.decode_from_client(codec.encode(message)) == message


def damage(message, data):
    frame = bytearray(codec.encode(message))
    fields = msgpack.unpackb(frame)
    fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(anything)
    is_accepted_whole_or_refused(msgpack.packb(fields))
    frame[data.draw(st.integers(0, len(frame) - 1))] = data.draw(st.integers(0, 255))
    is_accepted_whole_or_refused(bytes(frame))
    is_accepted_whole_or_refused(bytes(frame[: data.draw(st.integers(0, len(frame)))]))


test_damaged_messages_raise_only_refusals = given(client_messages, st.data())(damage)


@pytest.mark.full
@settings(max_examples=5000)
@given(client_messages, st.data())
def test_many_more_damaged_messages(message, data):
    damage(message, data)


def test_the_specification_names_every_field_and_code():
    words = set(re.findall(r"`(\w+)`", (ROOT / "proto" / "README.md").read_text()))
    structs = [each for each in vars(messages).values() if hasattr(each, "__struct_fields__")]
    fields = {field for struct in structs for field in struct.__struct_fields__}
    assert {*fields, *PART.names, *messages.RefusalCode.__args__} - words == set()
