"""Long searches for wrong answers. They survive crashes, and go on from where their log ends.

python tests/python/hunt.py opinfo --log opinfo.jsonl
python tests/python/hunt.py programs --count 20000 --log programs.jsonl
python tests/python/hunt.py shapes --gpu --jobs 8
"""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

# Each has `cases(options)`, which lists names, and `run(name, options)`, which gives counts and failures.
SEARCHES = {
    "opinfo": "opinfo",
    "layouts": "layouts",
    "programs": "random_programs",
    "products": "random_products",
    "weights": "random_weights",
    "windows": "random_windows",
    "special_products": "random_special_products",
    "losses": "random_losses",
    "prologues": "random_prologues",
    "selections": "random_selections",
    "sorts": "random_sorts",
    "awkward": "random_awkward",
    "stencils": "random_stencils",
    "shapes": "random_shapes",
    "sizes": "random_sizes",
    "scans": "random_scans",
    "modules": "random_modules",
    "attention": "random_attention",
    "caches": "random_caches",
    "packings": "random_packings",
    "regions": "random_regions",
    "wide_attention": "random_wide_attention",
    "updates": "random_updates",
    "states": "random_states",
    "calls": "random_calls",
    "tiles": "random_tiles",
    "saved": "random_saved",
    "files": "random_files",
}
CASES_PER_PROCESS = 2000  # A process keeps every kernel that it has compiled.
HUNG_SECONDS = 900


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("search", choices=SEARCHES)
    parser.add_argument("--log", type=Path, help="cases that are in it are not run again")
    parser.add_argument("--gpu", action="store_true", help="on a GPU, instead of in the emulator")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--seed", type=int, default=0, help="of the samples, or of the first program")
    parser.add_argument("--count", type=int, help="of cases: programs, or pairs of an operator and a dtype")
    parser.add_argument("--only", nargs="+", help="names of cases, operators or kinds of program")
    parser.add_argument("--dynamic", action="store_true", help="all through Dynamo, with symbolic sizes")
    parser.add_argument("--dtypes", nargs="+", help="opinfo: these alone")
    parser.add_argument("--samples", type=int, help="opinfo: the most for an operator in one dtype")
    parser.add_argument("--after", type=int, default=0, help="opinfo: leave out the first so many of those")
    parser.add_argument("--forms", type=int, help="opinfo: the most of a sample's four, drawn at random")
    parser.add_argument("--every-plan", action="store_true", help="programs: not just one plan each")
    options = parser.parse_args(arguments)
    options.device = "cuda" if options.gpu else "cpu"
    return options


def read(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def append(log, name, counts, failures):
    with log.open("a") as file:
        file.write(json.dumps({"case": name, "counts": counts, "failures": failures}) + "\n")


def work(options, share, current, since):
    os.environ |= {"WARPWELD_JOBS": "1", "OMP_NUM_THREADS": "1", "SYMPY_CACHE_SIZE": "100000"}
    os.environ.setdefault("WARPWELD_UNOPTIMISED", "1")
    if not options.gpu:
        os.environ["WARPWELD_DEVICE"] = "emulator"
    search = importlib.import_module(SEARCHES[options.search])
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", importlib.import_module("warpweld").FaultWarning)
    done = {record["case"] for record in read(options.log)}
    names = [name for name in search.cases(options)[share :: options.jobs] if name not in done]
    for name in names[:CASES_PER_PROCESS]:
        current.value, since.value = name.encode(), time.monotonic()
        counts, failures = search.run(name, options)
        append(options.log, name, counts, failures)
        current.value = b"."
        if options.gpu and any("CUDA" in failure for failure in failures):
            return  # The context may be lost.
    current.value = b"." * (len(names) > CASES_PER_PROCESS)


class Worker:
    """A process that is started again while its share has cases left."""

    def __init__(self, options, share):
        self.options, self.share = options, share
        self.context = multiprocessing.get_context("spawn")
        self.current, self.since = self.context.RawArray("c", 200), self.context.RawValue("d")
        self.start()

    def start(self):
        self.current.value, self.since.value = b"", time.monotonic()
        arguments = self.options, self.share, self.current, self.since
        self.process = self.context.Process(target=work, args=arguments, daemon=True)
        self.process.start()

    def goes_on(self):
        if time.monotonic() - self.since.value > HUNG_SECONDS:
            self.process.kill()
        if self.process.is_alive():
            return True
        name, code = self.current.value.decode(), self.process.exitcode
        if name not in ("", "."):
            append(self.options.log, name, {}, [f"the process ended with {code}"])
        elif code:
            sys.exit(f"a worker ended with {code}")
        if name:
            self.start()
        return bool(name)


def hunt(options):
    options.log.touch()
    end = time.monotonic() + options.seconds
    workers = [Worker(options, share) for share in range(options.jobs)]
    while workers and time.monotonic() < end:
        time.sleep(0.2)
        workers = [worker for worker in workers if worker.goes_on()]
    for worker in workers:
        worker.process.kill()
        worker.process.join()
    return read(options.log)


def summarise(records):
    totals = sum((Counter(record["counts"]) for record in records), Counter())
    failures = [f"{record['case']}: {failure}" for record in records for failure in record["failures"]]
    right = {record["case"].split()[0] for record in records if record["counts"].get("right in kernels")}
    lines = [f"{count:8} {what}" for what, count in sorted(totals.items())]
    last = f"{len(records)} cases; {len(right)} operators or programs in kernels; {len(failures)} failures"
    print(*failures, *lines, last, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    chosen = parse(sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        chosen.log = chosen.log or Path(folder, "log.jsonl")
        sys.exit(summarise(hunt(chosen)))
