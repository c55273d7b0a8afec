"""What text costs: a JSON schema on every row, and detokenizing a thousand requests at once.

python -m bench.features.text qwen3-0.6b
"""

import argparse
import json
import math
import random
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from bench.harness.checkpoints import SHAPES, shape_names
from bench.harness.dummy import dummy_llm
from bench.harness.workloads import Timer
from stepgraph import SamplingParams

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "guest"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
    "additionalProperties": False,
}
BOUNDED = RECORD | {
    "properties": RECORD["properties"] | {"name": {"type": "string", "maxLength": 40}}
}


def save_padded_tokenizer(name: str, vocab_size: int, folder: Path) -> None:
    """A real tokenizer, filled up with pairs of its own words, so that every id has text."""
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    content = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = content["model"]["vocab"]
    rng = random.Random(0)
    endings = [word for word in vocabulary if word.isascii() and word.isalpha() and len(word) < 4]
    words = [word for word in vocabulary if word.isalpha()]
    while len(vocabulary) < vocab_size:
        vocabulary.setdefault(rng.choice(words) + rng.choice(endings), len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shape_names())
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=["schema", "detokenize"])
    args = parser.parse_args()
    vocab_size = json.loads((SHAPES / args.shape / "config.json").read_text())["vocab_size"]
    with tempfile.TemporaryDirectory() as folder:
        save_padded_tokenizer(args.tokenizer, vocab_size, Path(folder))
        llm = dummy_llm(args.shape, tokenizer=folder, skip_tokenizer_init=False)
    timer = Timer(llm, SamplingParams)

    if args.only != "detokenize":
        # Random weights would never end a string. This ends one in about ten tokens.
        closing = {llm.get_tokenizer().convert_tokens_to_ids('"'): 0.7 * math.log(vocab_size / 6)}
        for name, record in (
            ("free", None),
            ("schema", RECORD),
            ("schema with maxLength", BOUNDED),
        ):
            schema = {"type": "array", "items": record, "minItems": 100}
            fields = {}
            if record:
                fields = {"structured_outputs": {"json": schema}, "logit_bias": closing}
            step = timer.step_ms(32, temperature=0.7, **fields)
            print(f"step of 32 rows, {name}: {step:.3f} ms")
    if args.only != "schema":
        lengths = [(32, 256)] * 1024
        for name, sampling in {
            "no text": {},
            "text": {"detokenize": True},
            "text and a stop string": {"detokenize": True, "stop": ["\nQuestion:"]},
        }.items():
            seconds = timer.typical(lengths, repeats=1, temperature=0.7, **sampling)
            print(f"1,024 requests, {name}: {1024 * 256 / seconds:,.0f} tokens/s")


if __name__ == "__main__":
    main()
