"""What the benchmarks of embedding and reranking share."""

import functools
import random
import timeit
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np

from bench.harness.workloads import median_seconds

_BATCH_SIZES = (256, 512, 1024)


def mixed_texts(count: int, min_words: int, max_words: int, seed: int) -> list[str]:
    """Of English that every Python has."""
    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    rng = random.Random(seed)
    starts = (rng.randrange(len(words) - 200) for _ in range(count))
    return [" ".join(words[start : start + rng.randint(min_words, max_words)]) for start in starts]


def compare(ours: Callable[[], np.ndarray], theirs: Callable[..., np.ndarray]) -> None:
    """Time both. `theirs` takes a `batch_size`, and gets the one that is fastest in a trial."""
    our_seconds = median_seconds(ours)
    print(f"stepgraph: {our_seconds:.3f} s", flush=True)
    results = ours()
    runs = {size: functools.partial(theirs, batch_size=size) for size in _BATCH_SIZES}
    trials = {}
    for size, run in runs.items():
        difference = np.abs(results - run()).max()  # and a warm-up at this size
        trials[size] = timeit.timeit(run, "import gc; gc.enable()", number=1)
        print(f"batches of {size}: {trials[size]:.3f} s, differing by {difference:.1e}", flush=True)
    best = min(trials, key=trials.__getitem__)
    seconds = median_seconds(runs[best])
    print(f"sentence-transformers at {best}: {seconds:.3f} s, {seconds / our_seconds:.2f} times")
