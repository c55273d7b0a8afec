import gc

from stepgraph.compile.garbage_collection import gc_disabled


def test_a_pause_that_begins_as_another_threads_ends_leaves_the_collector_on(monkeypatch):
    def paused_until_now():
        gc.enable()
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", paused_until_now)
        with gc_disabled():
            pass
    is_enabled = gc.isenabled()
    gc.enable()
    assert is_enabled
