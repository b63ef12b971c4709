"""Checks spurdog on a GPU, then times it, and prints a report to paste into a bug report.

    python benchmarks/gpu --device cuda

The timings take 36 GiB of the GPU's memory and 18 GiB of temporary files. The baseline needs PyTorch.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata, util
from pathlib import Path

import rates
from random_bundles import SHAPES, write_bundle
from rates import Work

from spurdog import LLM, SpurdogError
from spurdog.runtime.devices.discovery import choose_gpu, open_driver, parse_device

HERE = Path(__file__).parent
ONE = Work(1, 512)
ALL = [ONE, Work(1, 8192), Work(16, 512), Work(64, 512), Work(256, 512), Work(1, 0, 2048)]
MODELS = {"llama-8b/bf16": ALL, "llama-8b/int8": ALL, "llama-8b/int4": ALL, "qwen3-30b-a3b/int4": ALL}
POOL_TOKENS = 256 * 640


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def checks_pass(device: str) -> bool:
    """Every family against its reference, batch invariance, sampling and a drop."""
    workers = str(min(os.cpu_count() or 1, 8))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=line", "-n", workers, "tests/gpu"],
        cwd=HERE.parents[1],
        env=os.environ | {"SPURDOG_TEST_GPU": device},
        stdout=subprocess.PIPE,
        text=True,
    )
    *lines, summary = done.stdout.splitlines() or ["pytest did not start"]
    print(
        f"Checks: {summary}",
        *(f"- {line}" for line in lines if line.startswith(("FAILED", "ERROR"))),
        sep="\n",
    )
    return done.returncode == 0


def baseline_rates(number: int) -> dict[Work, float]:
    """In a process of its own, which gives its memory back."""
    if not util.find_spec("torch"):
        print("There is no baseline, since PyTorch is not installed.")
        return {}
    arguments = json.dumps([number, SHAPES["llama-8b"], ALL])
    done = subprocess.run([sys.executable, HERE / "baseline.py", arguments], stdout=subprocess.PIPE)
    if done.returncode:
        print("There is no baseline, since it failed.")
        return {}
    return {
        work: work.streams * work.new / each for work, each in zip(ALL, json.loads(done.stdout), strict=True)
    }


@contextmanager
def serving(bundle: Path, device: str) -> Iterator[int]:
    """Gives the port."""
    flags, log = (
        ["--port=0", f"--device={device}", f"--kv-cache-tokens={POOL_TOKENS}"],
        bundle.with_suffix(".log"),
    )
    with log.open("w") as file:
        server = subprocess.Popen(
            [sys.executable, "-m", "spurdog", "serve", bundle, *flags], stderr=file, stdout=file
        )
    try:
        while not (found := re.search(r"Serving on \S+:(\d+)", log.read_text())):
            try:
                server.wait(0.1)
            except subprocess.TimeoutExpired:
                continue
            raise SpurdogError(log.read_text().strip())
        yield int(found[1])
    finally:
        server.terminate()
        server.wait()


def time_model(name: str, device: str, baseline: dict[Work, float]) -> None:
    works = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        bundle = write_bundle(name, Path(folder, "bundle"))
        with LLM(bundle, device=device, kv_cache_tokens=POOL_TOKENS) as llm:
            llm.generate([1], max_tokens=8)
            direct = [rates.through_llm(llm, work) for work in works]
            bare = [rates.bare(llm, work) for work in works]
        with serving(bundle, device) as port:
            served = [rates.through_http(port, work) for work in works]
    for work, *found in zip(works, bare, direct, served, strict=True):
        to = baseline.get(work) if name.startswith("llama") else None
        show(
            name,
            work,
            f"{to:,.0f}" if to else "",
            *(f"{each:,.0f}" + (f" ({each / to:.2f})" if to else "") for each in found),
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto", help="cuda or hip, or one GPU as in cuda:1")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS, help="those to time")
    parser.add_argument("--no-checks", action="store_true", help="only the timings")
    flags = parser.parse_args()
    driver, number = parse_device(flags.device)
    if driver not in ("cuda", "hip"):
        parser.error("it needs an NVIDIA or AMD GPU, and `spurdog devices` lists those that are here")
    gpu = choose_gpu(driver, open_driver(driver), number)
    device, versions = f"{driver}:{gpu.number}", ("spurdog", "iree-base-runtime", "triton")
    print(f"{gpu.name} ({gpu.architecture}), {os.cpu_count()} CPUs, {platform.platform()}")
    print(
        f"Python {platform.python_version()}",
        *(f"{each} {metadata.version(each)}" for each in versions),
        sep=", ",
    )
    is_sound = flags.no_checks or checks_pass(device)
    if flags.models:
        baseline = baseline_rates(gpu.number)
        print("\nTokens a second, and the ratio to the bf16 baseline:\n")
        show("Model", "Work", "Baseline", "Bare steps", "`LLM`", "HTTP")
        show(*["---"] * 6)
        for name in flags.models:
            try:
                time_model(name, device, baseline)
            except SpurdogError as error:
                show(name, error)
                is_sound = False
    return 0 if is_sound else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SpurdogError as error:
        sys.exit(str(error))
