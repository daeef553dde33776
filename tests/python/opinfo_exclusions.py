"""The samples of OpInfo in which a difference from eager is no fault, each with the reason."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Exclusion:
    reason: str
    operators: str  # This and the next two are regular expressions.
    sample: str = ""  # Searched in the dtype, the device and the sample's summary.
    problem: str = "differs in"  # So shapes and dtypes are still compared.


EXCLUSIONS = [
    Exclusion("the contents are undefined", r"(new_)?empty\w*|resize_(as_)?"),
    Exclusion(
        "random numbers are not eager's",
        r"rand\w*|normal.*|uniform|bernoulli|exponential|cauchy|geometric|log_normal|multinomial|(svd|pca)_lowrank"
        r"|nn.functional.(\w*dropout.*|rrelu|fractional_max_pool.d|multi_head_attention_forward)",
    ),
    Exclusion(
        "of equal values eager takes any, unless its sort is stable",
        "m?sort|topk|kthvalue|(nan)?median",
        r"^(?!.*'stable': True)",
        r"(result\[1\]|grad) differs in",
    ),
    Exclusion(
        "of equal values eager takes any, unless its sort is stable", "argsort", r"^(?!.*'stable': True)"
    ),
    Exclusion(
        "a float too large for an integer is undefined", "byte|char|short|int|long", r"float.* cpu edges"
    ),
    Exclusion(
        "eager on a CPU overflows where its CUDA kernel does not",
        "remainder|fmod|__rmod__",
        "float.* cpu edges",
    ),
    Exclusion("eager on a CPU rounds once, and on a GPU after each step", "round.decimals.*", "float16 cpu"),
    Exclusion(
        "CUDA's hypot, unlike the CPU's, overflows at the largest float64", "hypot", "float64 cpu edges"
    ),
    Exclusion(
        "only eager on a CPU interpolates bytes, in fixed point",
        "nn.functional.*(bilinear|bicubic)",
        "uint8 cpu",
    ),
    Exclusion(
        "the gradient of a norm over one element is 0, where eager leaves rounding errors",
        r"nn.functional.layer_norm|native_layer_norm",
        r"float64.*\(1,\)",
        r"grad differs in .* it is 0.0, expected -?[\d.]+e-1\d",
    ),
    Exclusion(
        "as in FlashAttention, the gradients of queries and keys use the rounded result",
        "nn.functional.scaled_dot_product_attention",
        "float16 cpu",
        r"args\[[01]\].grad differs in",
    ),
    Exclusion(
        "PyTorch's tracer makes int64 of a bool to the power of a bool",
        "_foreach_pow",
        "bool",
        "is torch.int64 .* expected torch.bool",
    ),
    Exclusion("eager keeps 1/6 in float32", "nn.functional.hardsigmoid", "float64"),
    Exclusion("eager keeps 1/6 in float32", "nn.functional.hardswish", "float64 cuda"),
    Exclusion(
        "the contents are undefined",
        "torch.ops.aten._(flash|efficient)_attention_forward",
        "",
        r"result\[[23]\] differs in",
    ),
    Exclusion("random numbers are not eager's", r".*attention.*", r"'dropout_p': 0\.[1-9]"),
]


def exclusion(operator, sample, problem):
    for each in EXCLUSIONS:
        if (
            re.fullmatch(each.operators, operator)
            and re.search(each.sample, sample)
            and re.search(each.problem, problem)
        ):
            return each.reason
    return None
