"""Ten thousand texts of mixed length, from strings to one array, beside sentence-transformers.

python -m bench.comparisons.embeddings
"""

import argparse
import functools

import numpy as np
from sentence_transformers import SentenceTransformer

from bench.comparisons.pooling_jobs import compare, mixed_texts
from stepgraph import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=10000)
    args = parser.parse_args()
    texts = mixed_texts(args.texts, 3, 150, seed=0)
    llm = LLM(args.model, runner="pooling")

    def embed() -> np.ndarray:
        outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
        return np.stack([output.outputs.data for output in outputs])

    theirs = SentenceTransformer(args.model).half()
    compare(embed, functools.partial(theirs.encode, texts))


if __name__ == "__main__":
    main()
