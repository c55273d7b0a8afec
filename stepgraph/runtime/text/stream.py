"""What `LLM.stream` and `LLM.stream_chat` return."""

from collections.abc import Generator, Iterator

from stepgraph.outputs import RequestOutput


class TextStream(Iterator[str]):
    """Yields one completion's text as it comes. Closing or dropping it aborts the request.

    `output` and the properties are None until it is exhausted, and stay so if it is closed before.
    """

    def __init__(self, pieces: Generator[str, None, RequestOutput]) -> None:
        self._pieces = pieces
        self.output: RequestOutput | None = None
        """What `generate` would have returned for the request."""

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            output = end.value
        if output is not None:  # a generator returns its value only once
            self.output = output
            if self.finish_reason == "error":
                raise RuntimeError(f"the request failed: {output.outputs[0].stop_reason}")
        raise StopIteration

    def close(self) -> None:
        self._pieces.close()

    @property
    def finish_reason(self) -> str | None:
        return self.output.outputs[0].finish_reason if self.output else None

    @property
    def num_prompt_tokens(self) -> int | None:
        return len(self.output.prompt_token_ids) if self.output else None

    @property
    def num_output_tokens(self) -> int | None:
        return len(self.output.outputs[0].token_ids) if self.output else None
