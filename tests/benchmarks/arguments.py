"""The arguments of the shared `llm`."""

SMALL = {
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
    "dtype": "float32",
    "compilation_config": 0,
}
