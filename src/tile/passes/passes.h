// The passes of the lowering, in their order. Each has a file of its name, and leaves a function that means
// the same. Each example is a small program before and after, as WARPWELD_DUMP prints it but abridged.
#pragma once

#include "tile/draft.h"

namespace warpweld::tile {

// Loops count from 0 in steps of 1, index arithmetic stands where it is used, and Parallel loops do not nest.
// No statement changes its own bounds, corners or fill value.
//
//   for k in serial(2, 10, 4):              for k in serial(2):
//     at = k * 64                     ->      for i, j in parallel(8, 8):
//     for i in parallel(8):                     y[(2 + k * 4) * 64 + i, j] = 0
//       for j in parallel(8):
//         y[at + i, j] = 0
void normalise(Draft& draft);

// A copy or fill that each thread makes for itself becomes its own loop.
//
//   copy(x[thread.x * 4], own[0:4])   ->    for i in vectorized(4):
//                                             own[i] = x[thread.x * 4 + i]
void expand_private_copies(Draft& draft);

// 32 bits, unless an argument or an index needs more.
//
//   indices: int32                    ->    indices: int64
//   y[int64(block.x) * 4096] = 0            y[int64(block.x) * 4096] = 0
void choose_index_width(Draft& draft);

// Under Rules::wraps_negative_indices, an index that is sure to be negative counts from the end.
//
//   for i in parallel(8):             ->    for i in parallel(8):
//     y[i] = x[-1 - i] + x[i - 1]             y[i] = x[-1 - i + 8] + x[i - 1]
void wrap_negative_indices(Draft& draft);

// A StartCopy that TMA cannot make is made at once, by the threads.
//
//   start_copy(x[1], s[0:64], barrier=0)    ->    copy(x[1], s[0:64])
//                                                 synchronize()
void settle_started_copies(Draft& draft);

// A Parallel loop that only copies a tile becomes a Copy, if there is a better way to make that.
//
//   for i in parallel(256):           ->    copy(x[512:768], s[0:256])
//     s[i] = x[512 + i]
void recognise_copies(Draft& draft);

// A Gemm becomes a Product on the tensor cores, whose fragments get their layouts, or else loops.
//
//   fill(c, 0)                        ->    wgmma(a, b, c, clear=true)
//   gemm(a, b, c)
void choose_products(Draft& draft);

// The copies into a Pipelined loop's tiles start some iterations ahead.
//
//   for k in pipelined(8, stages=2):        fetch(ring=0, turn=0) with k = 0: copy(x[k * 64], s)
//     copy(x[k * 64], s)              ->    for k in pipelined(8, stages=2):
//     use s                                   fetch(ring=0, turn=k + 1) with k = k + 1: copy(x[k * 64], s)
//                                             await(ring=0, turn=k, s)
//                                             use s
//                                             release(ring=0, turn=k)
void pipeline_loops(Draft& draft);

// A Product's results leave through shared memory, if that is free by then, so that narrow stores and atomics
// come in whole rows.
//
//   copy(c, y[0, 0])                  ->    copy(c, result)
//                                           copy(result, y[0, 0])
void stage_results(Draft& draft);

// Other copies go to TMA where it can take them.
//
//   copy(x[0], s)                           fetch(ring=0, turn=0): copy(x[0], s)
//   other work                        ->    other work
//   copy(s, y[0])                           await(ring=0, turn=0, s)
//                                           send(s, y[0])
void use_tma(Draft& draft);

// What remains of the operations on tiles becomes Parallel loops and Folds.
//
//                                           for i, j in parallel(8, 64): terms[i, j] = float32(x[i, j])
//   reduce_sum(x, sums, axis=1)       ->    fold_sum(terms, total, axis=1)
//                                           for i in parallel(8): sums[i] = total[i]
void expand_tile_operations(Draft& draft);

// Accesses to an argument that has an Arrangement go to where its elements lie.
//
//   layout x[i, j] -> x[j, i]         ->    y[2, 5] = x[5, 2]
//   y[2, 5] = x[2, 5]
void arrange_arguments(Draft& draft);

// An access that is sure to leave a tile is an error.
//
//   shared s: float32[8]              ->    index 8 is outside axis 0 of 's', which has 8 elements.
//   for i in parallel(8): s[i + 1] = 0
void check_bounds(Draft& draft);

// Fragments and the loops over them get layouts. Where those conflict, values pass through shared memory.
//
//   fragment f: float32[128]                shared f: float32[128]
//   for i in parallel(128): f[i] = x[i]     for i in parallel(128): f[i] = x[i]
//   for i in parallel(128):           ->    for i in parallel(128):
//     y[i] = f[i] + f[127 - i]                y[i] = f[i] + f[127 - i]
void infer_layouts(Draft& draft);

// A branch that only some threads take is cut into pieces, if barriers may be needed between them.
//
//   if thread.x < 64:                       taken = thread.x < 64
//     s[thread.x] = 1                 ->    if taken: s[thread.x] = 1
//     y[thread.x] = s[63 - thread.x]        if taken: y[thread.x] = s[63 - thread.x]
void open_branches(Draft& draft);

// What a block does once is left to its first thread.
//
//   atomic_sum(count[0], 1)           ->    once: atomic_sum(count[0], 1)
void single_out_effects(Draft& draft);

// Shared buffers get panels, swizzles and addresses. Those that are not in use together share memory.
//
//   shared a, b: float32[256]         ->    shared a: float32[256] at bytes 0:1024
//   use a, and then b                       shared b: float32[256] at bytes 0:1024
void place_shared_buffers(Draft& draft);

// A barrier goes between two statements if one may write what another thread accesses in the other.
//
//   s[thread.x] = 1                         s[thread.x] = 1
//   y[thread.x] = s[127 - thread.x]   ->    synchronize()
//                                           y[thread.x] = s[127 - thread.x]
void insert_barriers(Draft& draft);

}  // namespace warpweld::tile
