from stepgraph.runtime.cache.state_pool import StatePool


def snapshot(pool, name, is_probationary=False):
    entry = pool.allocate_snapshot(is_probationary)
    pool.cache_blocks([entry], [name])
    pool.release([entry])


def cached(pool, names):
    return [name for name in names if pool.find(name) is not None]


def test_probationary_snapshots_beyond_their_share_go_first():
    pool = StatePool(8)
    for name in "abc":
        snapshot(pool, name)
    for name in "12345":
        snapshot(pool, name, is_probationary=True)
    pool.release([pool.share_hit("1")])
    for name in "def":
        snapshot(pool, name)
    assert cached(pool, "abcdef12345") == list("bcdef145")


def test_a_snapshot_never_evicts_the_latest_hit():
    pool = StatePool(2)
    snapshot(pool, "a")
    pool.release([pool.share_hit("a")])
    for name in "bcd":
        snapshot(pool, name)
    assert cached(pool, "abcd") == ["a", "d"]
    assert pool.allocate_snapshot() is not None
    assert pool.allocate_snapshot() is None
