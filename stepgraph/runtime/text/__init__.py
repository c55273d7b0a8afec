"""Between text and tokens: the tokenizer, the detokenizer and chat templates."""
