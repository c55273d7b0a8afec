"""Answer a few questions with a small chat model, on the GPU if there is one."""

from stepgraph import LLM, SamplingParams

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue? Answer in one sentence.",
]

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
answers = llm.chat(chats, SamplingParams(temperature=0, max_tokens=64))
for question, answer in zip(QUESTIONS, answers, strict=True):
    print(f"\n> {question}\n{answer.outputs[0].text}")
