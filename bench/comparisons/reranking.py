"""A hundred documents for each of a hundred queries, to scores, beside sentence-transformers.

python -m bench.comparisons.reranking
"""

import argparse
import functools

import numpy as np
from sentence_transformers import CrossEncoder

from bench.comparisons.pooling_jobs import compare, mixed_texts
from stepgraph import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--documents", type=int, default=100, help="for each query")
    args = parser.parse_args()
    queries = [x for x in mixed_texts(args.queries, 3, 15, seed=1) for _ in range(args.documents)]
    documents = mixed_texts(len(queries), 3, 150, seed=0)
    llm = LLM(args.model, runner="pooling")

    def rerank() -> np.ndarray:
        outputs = llm.score(queries, documents, truncate_prompt_tokens=-1, use_tqdm=False)
        return np.array([output.outputs.score for output in outputs])

    theirs = CrossEncoder(args.model).half()
    compare(rerank, functools.partial(theirs.predict, list(zip(queries, documents, strict=True))))


if __name__ == "__main__":
    main()
