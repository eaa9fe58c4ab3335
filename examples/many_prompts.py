"""Answers several questions at once, then streams one. It needs the `models` extra, not torch."""

import infini

llm = infini.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")

# The questions share their steps, and the system message is computed only once.
system = {"role": "system", "content": "You know geography, and answer in one short sentence."}
chats = [
    [system, {"role": "user", "content": f"What is the capital of {country}?"}]
    for country in ("France", "Japan", "Italy")
]
results = llm.chat(chats, max_tokens=16)
for result in results:
    print(result.text)

# A request gets the same tokens alone as it does among others.
streamed = []
for piece in llm.chat(chats[0], max_tokens=16, stream=True):
    print(piece.text, end="", flush=True)
    streamed += piece.token_ids
print()
assert streamed == results[0].token_ids
