import contextlib
import gc

from stepgraph.compile.garbage_collection import gc_disabled, gc_threshold_raised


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


def test_starts_that_overlap_restore_the_threshold():
    before = gc.get_threshold()
    with contextlib.ExitStack() as second, gc_threshold_raised():
        second.enter_context(gc_threshold_raised())
    after = gc.get_threshold()
    gc.set_threshold(*before)
    assert after == before
