"""Plants faults in a copy of the compiler, one at a time, and checks that a test of `make test` catches each."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "build" / "planted"
BUILD = COPY / "build" / "core"
TESTS_FAILED = 1  # Pytest has other statuses for a test that does not exist, or cannot be collected.


@dataclass(frozen=True)
class Fault:
    name: str
    path: str
    right: str  # Stands once in the file.
    wrong: str
    test: str


def every_plan(sample):
    return f"test_schedulers.py::test_every_plan[{sample}]"


# fmt: off
FAULTS = [
    Fault("dropped_barrier_in_reduction", "src/device/combine.cuh", "= state;\n  __syncthreads();", "= state;", every_plan("reduction-rows")),
    Fault("dropped_barrier_in_transpose", "src/schedule/transpose.cpp", "b.synchronize();", "", every_plan("transpose-odd")),
    Fault("dropped_proxy_fence", "src/device/staging.cuh", "if constexpr (Bulk) proxy_fence();", "", every_plan("inner_persistent-short_odd")),
    Fault("unfenced_statistics", "src/device/attention/backward_wgmma.cuh", "warp_proxy_fence();", ";", "test_attention.py::test_every_plan_on_a_small_gpu[0]"),
    Fault("unfenced_queries", "src/device/attention/forward_wgmma.cuh", "(C.rows_in_registers) warp_proxy_fence();", "(true);", "test_attention.py::test_queries_in_registers_give_their_stage_to_a_later_tile"),
    Fault("cluster_wait_for_a_block", "src/device/cluster_post.cuh", "barrier_wait_for_peers(", "barrier_wait(", every_plan("inner_persistent-long")),
    Fault("relaxed_grid_barrier", "src/device/grid_post.cuh", "atom.acq_rel.gpu", "atom.relaxed.gpu", every_plan("reduction-everything")),
    Fault("mask_off_by_one", "src/schedule/emit/walk.cpp", "b.integer(length_ - start)", "b.integer(length_ - start + 1)", every_plan("reduction-odd_rows")),
    Fault("index_bound_off_by_one", "src/device/index.cuh", "u64(index) >= u64(extent)", "u64(index) > u64(extent)", "test_interface.py::test_an_index_out_of_range_is_an_error[index]"),
    Fault("inexact_division", "src/device/index.cuh", "(__umulhi(bits, divisor.multiplier) + bits)", "(__umulhi(bits, divisor.multiplier - 1) + bits)", "test_schedulers.py::test_one_dynamic_program_serves_other_sizes_and_offsets[pointwise]"),
    Fault("alignment_not_in_the_key", "src/fusion/tasks.cpp", "facts_.holds(equal(phase, 0))", "facts_.hint(phase) == 0", "test_edge_cases.py::test_misaligned_after_aligned"),
    Fault("size_not_in_the_key", "src/base/facts.cpp", "holds(within(size, range.lowest, range.highest + 1));", "", "test_schedulers.py::test_one_dynamic_program_serves_other_sizes_and_offsets[inner]"),
    Fault("missed_overlap", "src/runtime/overlap.cpp", "distance >= a_bytes", "distance > 0", "test_aliasing.py::test_an_overlap_that_first_appears_on_a_later_call"),
    Fault("update_fused_with_its_readers", "src/fusion/merge.cpp", " || !overwrites_safely(merged)", " || (overwrites_safely(merged) && false)", "test_operators.py::test_an_input_is_replaced_by_a_function_of_its_other_elements"),
    Fault("workspace_not_cleared", "src/program/execution.cpp", "clear({memory.data, block.bytes})", "variant_.executor.mark_unwritten({memory.data, block.bytes})", every_plan("reduction-everything")),
    Fault("buffer_freed_early", "src/program/variant.cpp", "steps_needed[index_of(buffer)] = step + 1;", "steps_needed[index_of(buffer)] = step;", "test_interface.py::test_all_around_an_unknown_operator_still_fuses"),
    Fault("written_weights_loaded_early", "src/fusion/partition.cpp", "buffers[index_of(id)].is_constant = false;", "(void)id;", "test_skinny_gemm.py::test_a_weight_that_the_program_writes_is_not_loaded_early"),
    Fault("early_loads_after_a_foreign_kernel", "src/program/launcher.cpp", "source.grid.loads_early && !follows_own_kernel_", "false", "test_skinny_gemm.py::test_a_weight_that_another_kernel_has_just_written_is_not_loaded_early"),
    Fault("contracted_arithmetic", "src/runtime/nvrtc.cpp", '"--fmad=false"', '"--fmad=true"', "test_operators.py::test_a_chain_of_sums_and_products_rounds_where_eager_does"),
]
# fmt: on


def build():
    subprocess.run(["cmake", "--build", BUILD, "--target", "_core", "--", "--quiet"], check=True)


def prepare():
    """Copying keeps the files' times, so a second run compiles only what has changed."""
    for folder in ("cmake", "include", "python", "src", "tests"):
        shutil.rmtree(COPY / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, COPY / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy2(ROOT / name, COPY)
    for fault in FAULTS:
        (COPY / fault.path).touch()  # An earlier run may have left its object with the fault in it.
    settings = {
        "CMAKE_BUILD_TYPE": "Planted",
        "CMAKE_CXX_FLAGS_PLANTED": "-O1",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": COPY / "python" / "warpweld",
        "WARPWELD_PYTHON": "ON",
        "Python_EXECUTABLE": sys.executable,
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(
        ["cmake", "-S", COPY, "-B", BUILD, "-GNinja", "--log-level=WARNING", *definitions], check=True
    )
    build()


def run_tests(*tests):
    # -S keeps an editable install of warpweld out of the way.
    path = os.pathsep.join([str(COPY / "python"), sysconfig.get_path("platlib")])
    command = [
        sys.executable,
        "-S",
        "-m",
        "pytest",
        "-qx",
        "--tb=line",
        *(f"tests/python/{t}" for t in tests),
    ]
    return subprocess.run(
        command, cwd=COPY, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )


def outcome_of(fault):
    path = COPY / fault.path
    original = path.read_text()
    if original.count(fault.right) != 1:
        return f"STALE: {fault.path} does not have {fault.right!r} once"
    path.write_text(original.replace(fault.right, fault.wrong))
    try:
        build()
        done = run_tests(fault.test)
    finally:
        path.write_text(original)
    if done.returncode != TESTS_FAILED:
        return f"NOT CAUGHT by {fault.test} (status {done.returncode})"
    errors = (line for line in done.stdout.splitlines() if line.startswith("E "))
    return f"caught: {next(errors, '')[1:].strip()[:150]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the faults to plant; by default all")
    names = parser.parse_args().names
    if unknown := set(names) - {fault.name for fault in FAULTS}:
        parser.error(f"no fault is named {unknown.pop()}. There are {', '.join(f.name for f in FAULTS)}")
    faults = [fault for fault in FAULTS if fault.name in names or not names]
    prepare()
    if (done := run_tests(*(fault.test for fault in faults))).returncode:
        sys.exit(f"The tests fail with no fault planted:\n{done.stdout}{done.stderr}")
    caught = 0
    for fault in faults:
        outcome = outcome_of(fault)
        caught += outcome.startswith("caught")
        print(f"{fault.name:32}{outcome}", flush=True)
    print(f"{caught} of {len(faults)} faults were caught.")
    sys.exit(caught < len(faults))


if __name__ == "__main__":
    main()
