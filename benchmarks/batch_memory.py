"""The memory of `spurdog batch` as a job goes on, and its peak."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.csv"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            file.writelines(["id,prompt\n", *(f"{n},Row {n}\n" for n in range(arguments.rows))])
        command = ["batch", arguments.model, source, "-o", output, "--max-tokens", "1"]
        job, start = (
            psutil.Popen([sys.executable, "-m", "spurdog", *command], stderr=subprocess.DEVNULL),
            time.monotonic(),
        )
        rows, peak, shown = 0, 0, 0
        while job.poll() is None and not output.exists():
            time.sleep(0.1)
        with output.open("rb") as results:
            while job.poll() is None:
                rows, memory = rows + results.read().count(b"\n"), job.memory_info().rss
                peak = max(peak, memory)
                if rows >= max(10 * shown, 1000):
                    shown = 10 ** (len(str(rows)) - 1)
                    print(f"{rows:>9,} rows: {memory / 2**20:.0f} MiB", flush=True)
                time.sleep(0.05)
        with output.open("rb") as results:
            count = sum(1 for _ in results)
    seconds = time.monotonic() - start
    print(f"Peak {peak / 2**20:.0f} MiB. {count:,} results in {seconds:.0f} s, status {job.returncode}.")


if __name__ == "__main__":
    main()
