"""OpenAI's request and reply fields, which the server and the batch command share."""
