"""Splits the cold start of a torchvision network's training step into its stages, in processor seconds.

    python -m benchmarks.cold_start resnet50

It needs no GPU. The step has bfloat16 images, channels last. Planning is what a second pass over the same graphs
takes, when no kernel is left to compile.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import warpweld
from warpweld.frontend.explain import capture_passes
from warpweld.options import Options


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.process_time()
    result = work()
    return time.process_time() - began, result


def main() -> int:
    import torchvision

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "network", nargs="?", default="resnet50", choices=torchvision.models.list_models(), metavar="NAME"
    )
    parser.add_argument("--batch", type=int, default=128)
    options = parser.parse_args()
    with torch.device("meta"):
        model = torchvision.models.get_model(options.network).bfloat16().to(memory_format=torch.channels_last)
        images = torch.empty(
            options.batch, 3, 224, 224, dtype=torch.bfloat16, memory_format=torch.channels_last
        )

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(WARPWELD_CACHE_DIR=f"{folder}/kernels", TORCHINDUCTOR_CACHE_DIR=f"{folder}/traces")
        tracing, passes = timed(lambda: capture_passes(model, (images,), {}, Options(), True))
        translations = [each.translation for each, _ in passes]

        def plan() -> int:
            return sum(
                len(t.executable.explain(t.hints, [], "sm_90").kernels) for t in translations if t.executable
            )

        (compiling, launches), (planning, _) = timed(plan), timed(plan)
    print(f"{tracing:6.1f}  tracing and translating")
    print(f"{planning:6.1f}  planning {launches} launches")
    print(f"{compiling - planning:6.1f}  NVRTC, for {warpweld.stats().compiles} kernels")
    return 0


if __name__ == "__main__":
    sys.exit(main())
