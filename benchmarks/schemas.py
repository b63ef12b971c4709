"""Checks that real JSON schemas each give valid output or a refusal, and never an invalid "stop".

    git clone https://github.com/guidance-ai/jsonschemabench
    python benchmarks/schemas.py MODEL jsonschemabench/data

It takes a seeded sample of the folder's schemas. The jsonschema package is the judge.
"""

import argparse
import json
import random
import sys
from collections import Counter
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from referencing import Registry

import spurdog


def verdict(schema: dict, result: spurdog.GenerationResult) -> str:
    if result.finish_reason != "stop":
        return "cut at the length limit"
    # An empty registry, so that the judge never fetches a reference.
    judge = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        return "valid" if judge.is_valid(json.loads(result.text)) else "INVALID"
    except json.JSONDecodeError:
        return "INVALID"
    except Exception as error:
        return f"not judged ({type(error).__name__} in jsonschema)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=300, help="schemas (default 300)")
    parser.add_argument("--replies", type=int, default=4, help="replies for each (default 4)")
    parser.add_argument("--max-tokens", type=int, default=480, help="a reply's limit (default 480)")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    paths = sorted(args.folder.rglob("*.json"))
    if len(paths) < args.count:
        parser.error(f"{args.folder} has only {len(paths)} schemas.")

    schemas, replies = Counter(), Counter()
    with spurdog.LLM(args.model, threads=args.threads) as llm:
        # Only a reply that ends can be judged, so the model is urged to close what it opens.
        bias = {llm.tokenize(char, add_special_tokens=False)[-1]: 4 for char in '",]}'}
        options = {"n": args.replies, "max_tokens": args.max_tokens, "seed": 0, "logit_bias": bias}
        for path in random.Random(0).sample(paths, args.count):
            schema, outcome = json.loads(path.read_bytes()), "refused"
            try:
                result = llm.generate("JSON:", structured_outputs={"json": schema}, **options)
            except spurdog.RequestError as error:
                print(f"{path.name}: {error}", file=sys.stderr)
            else:
                verdicts = {each.text: verdict(schema, each) for each in (result, *result.alternatives)}
                replies.update(verdicts[each.text] for each in (result, *result.alternatives))
                outcome = "gave valid output" if "valid" in verdicts.values() else "gave none to judge"
                for text in (text for text, said in verdicts.items() if said == "INVALID"):
                    outcome = "gave INVALID output"
                    print(f"{path.name}: INVALID {text!r}", file=sys.stderr)
            schemas[outcome] += 1
    for name, counts in (("Schemas", schemas), ("Replies", replies)):
        print(f"{name}: {', '.join(f'{count:,} {outcome}' for outcome, count in counts.most_common())}")
    sys.exit(bool(replies["INVALID"]))


if __name__ == "__main__":
    main()
