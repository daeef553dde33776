// The passes of the lowering, in their order. Each has a file of its name, and leaves a function that means
// the same.
#pragma once

#include "tile/draft.h"

namespace warpweld::tile {

// Loops count from 0 in steps of 1, index arithmetic stands where it is used, and Parallel loops do not nest.
// No statement changes its own bounds, corners or fill value.
void normalise(Draft& draft);

// A copy or fill that each thread makes for itself becomes its own loop.
void expand_private_copies(Draft& draft);

// 32 bits, unless an argument or an index needs more.
void choose_index_width(Draft& draft);

// A Parallel loop that only copies a tile becomes a Copy, if there is a better way to make that.
void recognise_copies(Draft& draft);

// A Gemm becomes a Product, whose fragments get their layouts, or else loops.
void choose_products(Draft& draft);

// The copies into a Pipelined loop's tiles start some iterations ahead.
void pipeline_loops(Draft& draft);

// A Product's results leave through shared memory, if that is free by then, so that narrow stores and atomics
// come in whole rows.
void stage_results(Draft& draft);

// Other copies go to the copy engine where it can take them.
void use_copy_engine(Draft& draft);

// What remains of the operations on tiles becomes Parallel loops and Folds.
void expand_tile_operations(Draft& draft);

// Accesses to an argument that has an Arrangement go to where its elements lie.
void arrange_arguments(Draft& draft);

// An access that is sure to leave a tile is an error.
void check_bounds(Draft& draft);

// Fragments and the loops over them get layouts. Where those conflict, values pass through shared memory.
void infer_layouts(Draft& draft);

// A branch that only some threads take is cut into pieces, if barriers may be needed between them.
void open_branches(Draft& draft);

// What a block does once is left to its first thread.
void single_out_effects(Draft& draft);

// Shared buffers get panels, swizzles and addresses. Those that are not in use together share memory.
void place_shared_buffers(Draft& draft);

// A barrier goes between two statements if one may write what another thread accesses in the other.
void insert_barriers(Draft& draft);

}  // namespace warpweld::tile
