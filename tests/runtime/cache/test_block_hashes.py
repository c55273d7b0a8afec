"""Block hashes name a KV connector's entries, so they must never change."""

import hashlib
import random

import numpy as np
import pytest

from stepgraph.runtime.cache.block_hashes import BlockHasher

BLOCK_SIZE = 4


def expected_hashes(tokens, lookahead, salt, extra_keys):
    chain = [hashlib.sha256(b"salt" + salt).digest()]
    for block in range((len(tokens) - lookahead) // BLOCK_SIZE):
        data = tokens[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE + lookahead].tobytes()
        extra_key = b"".join(extra_keys[block : block + 1])
        chain.append(hashlib.sha256(chain[-1] + data + extra_key).digest())
    return chain[1:]


@pytest.mark.parametrize("lookahead", [0, 1])
def test_hashes_do_not_depend_on_earlier_prompts(lookahead, monkeypatch):
    monkeypatch.setattr("stepgraph.runtime.cache.block_hashes._MIN_REMEMBERED_TOKENS", 5)
    chance = random.Random(0)
    hasher = BlockHasher(BLOCK_SIZE, lookahead)
    for _ in range(500):
        tokens = np.array(chance.choices([0, 1], [9, 1], k=chance.randint(1, 20)), np.int32)
        salt = chance.choice([b"", b"", b"", b"another"])
        extra_keys = chance.choice([[], [], [], [b"", b"an image"]])
        hashes = []
        hasher.extend(hashes, tokens[: chance.randint(1, 20)], salt, extra_keys)
        hasher.extend(hashes, tokens, salt, extra_keys)
        assert hashes == expected_hashes(tokens, lookahead, salt, extra_keys)
