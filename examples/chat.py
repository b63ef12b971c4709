"""An answer in one line, then another as it is written."""

import spurdog

with spurdog.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    print(llm.chat("What is the capital of France?", temperature=0, max_tokens=32).text)

    for delta in llm.stream_chat("Write a line about sharks.", max_tokens=32):
        print(delta, end="", flush=True)
    print()
