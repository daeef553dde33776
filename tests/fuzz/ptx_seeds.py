"""Writes inputs for the PTX fuzzer to start from: a kernel for each form of statement that NVRTC emits."""

import re
import sys
from pathlib import Path

import warpweld
from benchmarks.attention import ATTENTION
from benchmarks.suites import KERNELS
from benchmarks.workload import Tensors

KERNEL = """.version 8.8
.target sm_90a
.file 1 "k.cu"
.extern .shared .align 16 .b8 tile[];
.global .align 1 .b8 text[3] = {104, 105};
.const .align 8 .u64 address = generic(text)+1;
.func (.param .b32 result) twice(.param .b32 x) {
.reg .b32 %r<2>; ld.param.b32 %r1, [x]; st.param.b32 [result], %r1; ret;
}
.visible .entry k(.param .u64 .ptr .align 1 first) .maxntid 32, 1, 1 {
.reg .pred %p<9>; .reg .b16 %rs<9>; .reg .b32 %r<9>; .reg .f32 %f<9>; .reg .b64 %rd<9>; .reg .f64 %fd<9>;
.loc 1 2 3
$L__BB0_1:
STATEMENT
}
"""
CALL = "{ .param .b32 a; .param .b32 b; call.uni (b), twice, (a); }"


def main(folder):
    statements = {"call": CALL}
    for workload in (*KERNELS, ATTENTION[0]):
        report = warpweld.explain(workload.fn, *workload.arguments(Tensors("meta")), backward=workload.train)
        for kernel in report.kernels:
            for statement, form in re.findall(
                r"^\s*((?:@\S+ )?([a-z][\w.:]*)\s[^;]*;)", kernel.ptx, re.MULTILINE
            ):
                statements.setdefault(
                    form, re.sub(r"\$L\w+", "$L__BB0_1", re.sub(r"\w+_param_\d+", "first", statement))
                )
    folder.mkdir(parents=True, exist_ok=True)
    for form, statement in statements.items():
        (folder / form.replace(":", "_")).write_text(KERNEL.replace("STATEMENT", statement))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
