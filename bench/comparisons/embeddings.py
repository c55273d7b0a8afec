"""Ten thousand texts of mixed length, from strings to one array, beside sentence-transformers.

python -m bench.comparisons.embeddings
"""

import argparse
import functools
import random
from pydoc_data.topics import topics

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from bench.harness.workloads import median_seconds
from stepgraph import LLM


def mixed_texts(count: int) -> list[str]:
    """From a phrase to a paragraph, of English that every Python has."""
    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    rng = random.Random(0)
    starts = (rng.randrange(len(words) - 200) for _ in range(count))
    return [" ".join(words[start : start + rng.randint(3, 150)]) for start in starts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=10000)
    args = parser.parse_args()
    texts = mixed_texts(args.texts)
    llm = LLM(args.model, runner="pooling")

    def embed() -> np.ndarray:
        outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
        return np.stack([output.outputs.data for output in outputs])

    ours = median_seconds(embed)
    print(f"stepgraph: {ours:.3f} s", flush=True)
    theirs = SentenceTransformer(args.model)
    print(f"largest difference: {np.abs(embed()[:256] - theirs.encode(texts[:256])).max():.1e}")
    for size in (32, 512):  # its defaults, and then at its best
        if size > 32 and torch.cuda.is_available():
            theirs = theirs.half()
        seconds = median_seconds(functools.partial(theirs.encode, texts, batch_size=size))
        name = f"sentence-transformers, {theirs.dtype}, batches of {size}"
        print(f"{name}: {seconds:.3f} s, {seconds / ours:.2f} times", flush=True)


if __name__ == "__main__":
    main()
