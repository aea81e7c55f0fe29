from hypothesis import given
from hypothesis import strategies as st

from layerwatch._transport.spool_format import EntryKind, SpoolEntry, pack, unpack

# A frame may hold anything, the start of a header too.
frames = st.lists(st.binary(min_size=1, max_size=40) | st.just(b"\xf7LWS"), min_size=1, max_size=4)
entries = st.lists(frames.map(b"".join), min_size=1, max_size=6).map(
    lambda found: [
        SpoolEntry(EntryKind.BATCH, f, seq, seq, seq, 7) for seq, f in enumerate(found, 1)
    ]
)


def whole(data):
    return [entry for entry in unpack(bytes(data)) if entry.frame]


def ends(written):
    return [sum(len(pack(each)) for each in written[: n + 1]) for n in range(len(written))]


def test_the_format_is_fixed():
    assert pack(SpoolEntry(EntryKind.BATCH, b"ab", 1, 2, 3, 4)).hex() == (
        "f74c575301000300020000006d48839e01000000000000000200000000000000"
        "0300000000000000040000000000000060e1dd916162"
    )


@given(entries, st.data())
def test_a_cut_costs_only_what_lies_behind_it(written, data):
    content = b"".join(map(pack, written))
    cut = data.draw(st.integers(0, len(content)))
    assert whole(content[:cut]) == [
        e for e, end in zip(written, ends(written), strict=True) if end <= cut
    ]


@given(entries, st.data())
def test_a_flipped_bit_costs_exactly_its_entry(written, data):
    content = bytearray(b"".join(map(pack, written)))
    position = data.draw(st.integers(0, len(content) - 1))
    content[position] ^= 1 << data.draw(st.integers(0, 7))
    hit = sum(end <= position for end in ends(written))
    assert whole(content) == written[:hit] + written[hit + 1 :]
