"""OpenVINO GenAI's continuous batching as a peer for serving.py, with no HTTP. Run it in a venv of its own.

It reads one load a line, and answers with each request's times. After its folder and its threads it
may be given --prefix-caching.
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


def main(folder: str, threads: str, *flags: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 2, "--prefix-caching" in flags
    pipeline = genai.ContinuousBatchingPipeline(
        folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": int(threads)}
    )
    for line in sys.stdin:
        prompts, tokens_out = json.loads(line)
        config = genai.GenerationConfig(max_new_tokens=tokens_out, ignore_eos=True, do_sample=False)
        sent = time.perf_counter()
        handles = [
            pipeline.add_request(n, openvino.Tensor(np.array([ids])), config) for n, ids in enumerate(prompts)
        ]
        arrivals: list[list[float]] = [[] for _ in handles]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            for handle, times in zip(handles, arrivals, strict=True):
                while handle.can_read():
                    times += [
                        time.perf_counter() for output in handle.read().values() for _ in output.generated_ids
                    ]
        assert all(len(times) == tokens_out for times in arrivals)
        print(json.dumps([sent, arrivals]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
