"""The import path `vllm.logprobs`."""

from stepgraph.outputs import Logprob
from stepgraph.outputs import Logprobs as PromptLogprobs
from stepgraph.outputs import Logprobs as SampleLogprobs

__all__ = ["Logprob", "PromptLogprobs", "SampleLogprobs"]
