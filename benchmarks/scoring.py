"""Times a 5-shot multiple-choice task under lm-evaluation-harness on some servers, and compares its scores.

It needs `pip install 'lm_eval[api]' transformers`. The questions are made here, and each draws its own five
examples, so only its four choices share a context. Each repeat has new questions.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

NAMES = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "June", "Kofi", "Lena"]
PLACES = ["harbour", "market", "library", "orchard", "station", "museum", "bakery", "lighthouse"]
THINGS = ["a red kite", "an old map", "two lemons", "a brass key", "a wool scarf", "a tin whistle"]


def question(rng):
    facts = list(zip(*(rng.sample(each, 4) for each in (NAMES, PLACES, THINGS)), strict=True))
    story = " ".join(
        f"{name} walked to the {place} and came back with {thing}." for name, place, thing in facts
    )
    choices, (name, _, thing) = rng.sample([each[2] for each in facts], 4), rng.choice(facts)
    return {
        "text": f"{story}\nWhat did {name} bring back?",
        "choices": choices,
        "label": choices.index(thing),
    }


def task(folder, seed, count):
    rng, files = random.Random(seed), {}
    for split in ("train", "test"):
        files[split] = str(Path(folder, f"{split}{seed}.jsonl"))
        Path(files[split]).write_text("".join(json.dumps(question(rng)) + "\n" for _ in range(count)))
    return {
        "task": f"errands{seed}",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": folder},
        "training_split": "train",
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{text}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }


def evaluate(url, config, arguments):
    """The seconds, the accuracy, and each question's log-likelihoods."""
    model = {
        "model": arguments.model,
        "base_url": f"{url}/v1/completions",
        "tokenizer_backend": arguments.tokenizer,
    }
    start = time.perf_counter()
    report = lm_eval.simple_evaluate(
        "local-completions",
        model,
        [dict(config)],
        num_fewshot=5,
        batch_size=arguments.batch_size,
        task_manager=TaskManager(include_defaults=False),  # Listing its own tasks takes 10 s.
    )
    seconds, samples = time.perf_counter() - start, report["samples"][config["task"]]
    scores = [[each[0] for each in sample["filtered_resps"]] for sample in samples]
    return seconds, report["results"][config["task"]]["acc,none"], scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+", help="The others are compared with the first.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokenizer", default="huggingface", choices=["huggingface", "remote"])
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    runs = {url: [] for url in arguments.urls}
    with tempfile.TemporaryDirectory() as folder:
        evaluate(arguments.urls[0], task(folder, -99, 6), arguments)  # Imports and loads what lm-eval needs.
        for seed in range(arguments.repeats):
            for url, own in runs.items():
                own.append(evaluate(url, task(folder, seed, arguments.questions), arguments))
    first = runs[arguments.urls[0]]
    for url, own in runs.items():
        pairs = [pair for a, b in zip(own, first, strict=True) for pair in zip(a[2], b[2], strict=True)]
        largest = max(abs(x - y) for a, b in pairs for x, y in zip(a, b, strict=True))
        same = sum(a.index(max(a)) == b.index(max(b)) for a, b in pairs)
        speed = statistics.median(b[0] / a[0] for a, b in zip(own, first, strict=True))
        print(
            f"{url}: {statistics.median(run[0] for run in own):.1f} s, {speed:.2f} times the first's speed, "
            f"accuracy {statistics.mean(run[1] for run in own):.3f}, "
            f"the same choice on {same} of {len(pairs)}, log-likelihoods within {largest:.2g}"
        )


if __name__ == "__main__":
    main()
