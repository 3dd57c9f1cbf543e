"""The compiled hashes against xxhash's own Python interface, at every length that takes another path."""

import random

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from stream_app.engine.keys import draw_tickets, id_keys, locate

RNG = random.Random(1)
IDS = [RNG.randbytes(length) for length in (*range(1, 300), 1_024, 2_048)]


def test_shards_and_keys():
    halves = [divmod(xxh3_128_intdigest(each), 2**64) for each in IDS]
    shards, keys = locate(IDS, 7)
    assert list(zip(shards.tolist(), keys.tolist(), strict=True)) == [(high % 7, low) for high, low in halves]


def test_tickets():
    salts = [RNG.getrandbits(64) for _ in IDS]
    assert draw_tickets(IDS, salts).tolist() == [each % 10**9 for each in map(xxh3_64_intdigest, IDS, salts)]


def test_outcome_ids():
    assert id_keys([b"", *IDS]).tolist() == [0, *(xxh3_64_intdigest(each) | 1 for each in IDS)]
