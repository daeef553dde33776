"""External calls, warps' votes and shuffles, and packed and ordered atomics."""

import pytest
import torch

import warpweld
from tile_harness import assert_equal, build, whole_numbers
from warpweld import tile as T

# `add` is also a name of the compiler's own device headers.
SOURCE = """
__device__ int add(int a, int b) { return a + 2 * b; }

template <int Count, class Half>
__device__ void unpack(const uint8_t* packed, Half* values) {
  for (int i = 0; i < Count; ++i) values[i] = ww::narrow<half_t>(float(packed[i / 2] >> i % 2 * 4 & 15));
}

__device__ void swap_with_next_row(float* element) {
  const float own = element[0];
  element[0] = element[32];
  element[32] = own;
}
"""


def test_a_function_of_the_users_takes_scalars_and_addresses(device):
    @T.prim_func
    def kernel(P: T.Tensor((64,), "uint8"), Y: T.Tensor((32, 4), "float16"), Z: T.Tensor((32, 8), "float32")):
        T.import_source(SOURCE)
        with T.Kernel(1, threads=32):
            tx, values = T.get_thread_binding(), T.alloc_local((4,), "float16")
            T.call_extern("handle", "unpack<4>", T.access_ptr(P[2 * tx], "r"), T.address_of(values[0]))
            T.copy(values, Y[tx, :])

            tile = T.alloc_shared((8, 32), "float32")
            for i, j in T.Parallel(T.call_pure_extern("int32", "add", 2, 3), 32):
                tile[i, j] = T.call_extern("add", j, i * 100, dtype="int32")
            for j in T.Parallel(32):
                T.call_extern("handle", "swap_with_next_row", T.address_of(tile[0, j]))
            for j, i in T.Parallel(32, 8):
                Z[j, i] = tile[i, j]

    packed = torch.randint(256, (64,), dtype=torch.uint8, device=device)
    compiled = build(kernel, out_idx=[1, 2])
    y, z = compiled(packed)
    assert_equal(y, torch.stack([packed & 15, packed >> 4], 1).view(32, 4))
    assert_equal(z.cpu(), torch.arange(32)[:, None] + 200 * torch.tensor([1, 0, 2, 3, 4, 5, 6, 7]))
    assert [each.name for each in compiled.written] == ["Y", "Z"]


def test_a_function_of_a_threads_own_array_has_a_result_for_each_thread(device):
    @T.prim_func
    def kernel(Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64, prelude="__device__ int first(const int* x) { return *x; }"):
            tx, own, tile = (
                T.get_thread_binding(),
                T.alloc_local((1,), "int32"),
                T.alloc_shared((64,), "int32"),
            )
            own[0] = tx
            mine = T.call_pure_extern("int32", "first", T.access_ptr(own, "r"))
            tile[mine] = mine
            Y[tx] = tile[63 - tx]

    assert build(kernel)().tolist() == list(range(63, -1, -1))


@pytest.mark.host
def test_a_fault_in_the_users_source_is_the_users_error():
    @T.prim_func
    def kernel(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, prelude="__device__ int one() { return 1; }"):
            Y[0] = T.call_extern("int32", "two")

    with pytest.raises(warpweld.UserError, match=r'(?s)does not compile.*"two"') as caught:
        build(kernel).get_binaries()
    assert "namespace ww" not in str(caught.value)


def test_votes_shuffles_of_a_width_and_counts_of_bits(device):
    @T.prim_func
    def kernel(Y: T.Tensor((9, 32), "int64")):
        with T.Kernel(1, threads=32):
            lane = T.get_lane_idx()
            Y[0, lane] = T.shfl_sync(lane, 1, width=8)
            Y[1, lane] = T.shfl_down(T.float16(lane), 3, width=16)
            Y[2, lane] = T.ballot_sync(lane % 2 == 1)
            Y[3, lane] = T.any_sync(lane == 5) != 0 and T.all_sync(lane != 5) == 0
            Y[4, lane] = T.popcount(T.int8(-lane))
            Y[5, lane] = T.clz(T.int16(lane))
            Y[6, lane] = T.clz(T.int64(lane) << 32)
            Y[7, lane] = lane
            if lane < 4:
                Y[7, lane] = T.shfl_xor(lane, 1, mask=0xF)
            T.sync_warp()
            for i in T.parallel(8, 40):
                Y[8, i - 8] = i

    wanted = [
        [
            lane // 8 * 8 + 1,
            lane + 3 * (lane % 16 < 13),
            0xAAAAAAAA,
            1,
            (-lane % 256).bit_count(),
            16 - lane.bit_length(),
            64 - (lane << 32).bit_length(),
            lane ^ (lane < 4),
            lane + 8,
        ]
        for lane in range(32)
    ]
    assert build(kernel)().T.tolist() == wanted


def test_packed_atomics_and_dot_products_take_runs_of_neighbours(device):
    @T.prim_func
    def kernel(
        X: T.Tensor((3, 16), "int8"), Sums: T.Tensor((2, 16), "float32"), Dots: T.Tensor((3, 4), "int32")
    ):
        with T.Kernel(3, threads=32) as bx:
            for i in T.Parallel(4):
                T.atomic_addx4(Sums[0, 4 * i], X[bx, 4 * i])
                T.atomic_addx2(Sums[1, 4 * i], X[bx, 4 * i])
                Dots[bx, i] = 1
                T.dp4a(X[bx, 4 * i], X[0, 4 * i], Dots[bx, i])

    x, sums = whole_numbers(device, 3, 16) * 40, torch.zeros(2, 16, device=device)
    assert_equal(build(kernel)(x.char(), sums), (x * x[0]).view(3, 4, 4).sum(2) + 1)
    assert_equal(sums, torch.stack([x.sum(0), x.sum(0) * (torch.arange(16, device=device) % 4 < 2)]))


def test_ordered_atomics_hand_data_from_one_block_to_another(device):
    @T.prim_func
    def kernel(Parts: T.Tensor((4,), "int32"), Done: T.Tensor((2,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(4, threads=1) as bx:
            Parts[bx] = bx + 1
            if T.atomic_add(Done[0], 1, "acq_rel", return_prev=True) == 3:
                T.atomic_store(Done[1], T.atomic_load(Done[0], "acquire"), "release")
                Total[0] = Parts[0] + Parts[1] + Parts[2] + Parts[3]

    done = torch.zeros(2, dtype=torch.int32, device=device)
    assert build(kernel, out_idx=[0, 2])(done)[1].item() == 10
    assert done.tolist() == [4, 4]
