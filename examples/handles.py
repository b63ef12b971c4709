"""Two requests in one batch: one is stopped early, and the other runs to its end."""

import spurdog

with spurdog.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    story = llm.submit("Once upon a time", ignore_eos=True)
    fact = llm.submit("The largest ocean is", max_tokens=8, temperature=0)

    for outputs in story:
        if outputs[0].usage.completion_tokens >= 5:
            story.stop()  # What it has made stays readable. After drop() it would not.

    for handle in (story, fact):
        [output] = handle.read_all()
        print(handle.get_status().name, repr(output.text))
