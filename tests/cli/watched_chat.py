"""`spurdog chat` on its own terminal. It notes each request, and "say JSON" dictates a reply."""

import fcntl
import json
import signal
import sys
import termios
import time
from pathlib import Path

from spurdog import LLM
from spurdog.cli import main

submit_chat = LLM.submit_chat


def watched(llm, messages, **options):
    while (stats := llm.stats()).running + stats.waiting:  # A reply that was left running hangs the test.
        time.sleep(0.002)
    Path("request.json").write_text(json.dumps({"messages": messages, "drops": stats.drops, **options}))
    if (text := messages[-1]["content"]).startswith("say "):
        options["structured_outputs"] = {"choice": [json.loads(text.removeprefix("say "))]}
    else:
        options |= {"ignore_eos": True, "logit_bias": {ord("z"): 100}}
    return submit_chat(llm, messages, **options)


if __name__ == "__main__":
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    LLM.submit_chat = watched
    main(["chat", "--threads", "1", *sys.argv[1:]])
