"""From ATen's operators to the core's nodes. Importing a module enters its operators in the tables."""

from warpweld.lowering import (  # noqa: F401
    activations,
    bit_casts,
    convolutions,
    corrections,
    creation,
    elementwise,
    float8,
    foreach,
    indexing,
    losses,
    norms,
    pooling,
    products,
    random,
    reductions,
    scatters,
    upsampling,
    views,
)
