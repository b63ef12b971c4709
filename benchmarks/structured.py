"""Measures what a JSON schema costs: the same streams with one and without, taken in turn.

    python benchmarks/structured.py HuggingFaceTB/SmolLM2-135M-Instruct

The schema asks for a list too long to finish, so both kinds of run make the same number of tokens.
"""

import argparse
import asyncio
import statistics
import time

import spurdog

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["captain", "cook", "diver"]},
        "skills": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "skills"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 1000}
KINDS = {"plain": {"ignore_eos": True}, "schema": {"structured_outputs": {"json": SCHEMA}}}


async def rate(llm: spurdog.LLM, args: argparse.Namespace, options: dict) -> float:
    async def stream(seed: int) -> None:
        prompt = "List the crew of a ship in JSON."
        async for outputs in llm.submit_chat(prompt, max_tokens=args.tokens, seed=seed, **options):
            made = outputs[0].usage.completion_tokens
        if made != args.tokens:
            raise SystemExit(f"A stream made {made} tokens, not {args.tokens}. Ask for fewer.")

    start = time.perf_counter()
    await asyncio.gather(*map(stream, range(args.streams)))
    return args.streams * args.tokens / (time.perf_counter() - start)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=8, help="streams at once (default 8)")
    parser.add_argument("--tokens", type=int, default=128, help="each stream's length (default 128)")
    parser.add_argument("--repeats", type=int, default=5, help="pairs of runs (default 5)")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    with spurdog.LLM(args.model, threads=args.threads) as llm:
        print(llm.info)
        await rate(llm, args, KINDS["schema"])
        rates = {kind: [] for kind in KINDS}
        for repeat in range(args.repeats):
            for kind in sorted(KINDS, reverse=bool(repeat % 2)):
                rates[kind].append(await rate(llm, args, KINDS[kind]))
    for kind, runs in rates.items():
        print(f"{kind}: {statistics.median(runs):,.1f} tokens/s ({min(runs):,.1f} to {max(runs):,.1f})")
    kept = statistics.median(a / b for a, b in zip(rates["schema"], rates["plain"], strict=True))
    print(f"With a schema, {args.streams} streams keep {kept:.1%} of their speed.")


if __name__ == "__main__":
    asyncio.run(main())
