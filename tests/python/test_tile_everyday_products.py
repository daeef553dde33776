"""Kernels around matrix products, as TileLang's users write them."""

import pytest
import torch
import torch.nn.functional as F

import warpweld.tile.language as T
from harness import BF16, BOOL, F16, I8, I32, U8, assert_same
from warpweld import tile as tilelang
from warpweld.tile.intrinsics import make_mma_swizzle_layout

thorough = pytest.mark.thorough
ROWS = T.GemmWarpPolicy.FullRow


@tilelang.jit(out_idx=[2], target="cuda")
def matmul(M, N, K, bm=64, bn=64, bk=32, dtype="float16", accum="float", stages=3, threads=128):
    @T.prim_func
    def main(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), accum)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (bx, by):
            A_shared = T.alloc_shared((bm, bk), dtype)
            B_shared = T.alloc_shared((bk, bn), dtype)
            C_local = T.alloc_fragment((bm, bn), accum)
            T.annotate_layout({A_shared: make_mma_swizzle_layout(A_shared)})
            T.use_swizzle(panel_size=10, enable=True)
            T.clear(C_local)
            for ko in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[by * bm, ko * bk], A_shared)
                for k, j in T.Parallel(bk, bn):
                    B_shared[k, j] = B[ko * bk + k, bx * bn + j]
                T.gemm(A_shared, B_shared, C_local)
            T.copy(C_local, C[by * bm, bx * bn])

    return main


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(
            {"dtype": "bfloat16", "bm": 128, "bn": 128, "threads": 256, "stages": 0}, marks=thorough
        ),
        pytest.param({"accum": "float16", "bm": 16, "bn": 32, "bk": 16, "threads": 64}, marks=thorough),
        pytest.param({"dtype": "float32", "bm": 32, "bn": 32}, marks=thorough),
        pytest.param({"dtype": "int8", "accum": "int32", "bk": 64}, marks=thorough),
        pytest.param({"bm": 48, "bn": 24, "bk": 48, "threads": 96}, marks=thorough),
    ],
    ids=str,
)
def test_a_product_with_symbolic_rows_and_ragged_edges(new, settings):
    dtype, accum = (
        getattr(torch, settings.get(name, usual)) for name, usual in (("dtype", "half"), ("accum", "float"))
    )
    a, b = new.whole(70, 88, dtype=dtype) - 4, new.whole(88, 75, dtype=dtype) - 4
    assert_same(matmul(T.symbolic("m"), 75, 88, **settings)(a, b), (a.float() @ b.float()).to(accum))


def test_a_kernel_that_meets_other_tensors_of_the_same_shape_reads_those(new):
    kernel = matmul(64, 64, 64)
    first, second = new.whole(2, 64, 64, dtype=F16)
    for a in (first, first, second, first):
        assert_same(kernel(a, second), a.float() @ second.float())


@thorough
def test_a_product_split_along_k_adds_atomically(new):
    @T.prim_func
    def main(
        A: T.Tensor((256, 64), "bfloat16"), B: T.Tensor((72, 256), "bfloat16"), C: T.Tensor((64, 72), "float")
    ):
        with T.Kernel(2, 1, 2, threads=128) as (bx, _, bz):
            A_shared, B_shared = T.alloc_shared((32, 64), "bfloat16"), T.alloc_shared((64, 32), "bfloat16")
            C_local, C_shared = T.alloc_fragment((64, 64), "float"), T.alloc_shared((64, 64), "float")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[bz * 128 + k * 32, 0], A_shared)
                T.copy(B[bx * 64, bz * 128 + k * 32], B_shared)
                T.gemm(A_shared, B_shared, C_local, True, True, clear_accum=k == 0)
            T.copy(C_local, C_shared)
            if bz == 0:
                T.atomic_add(C[0, bx * 64], C_shared)
            else:
                for i, j in T.Parallel(64, 64):
                    T.atomic_add(C[i, bx * 64 + j], C_local[i, j])

    a, b, c = new.whole(256, 64, dtype=BF16), new.whole(72, 256, dtype=BF16), new.whole(64, 72)
    wanted = c + a.float().T @ b.float().T
    tilelang.compile(main)(a, b, c)
    assert_same(c, wanted)


@thorough
def test_persistent_blocks_skip_the_tiles_that_a_mask_leaves_out(new):
    @T.prim_func
    def main(
        A: T.Tensor((192, 160), "float16"),
        B: T.Tensor((160, 128), "float16"),
        Mask: T.Tensor((3, 5), "bool"),
        Bias: T.Tensor((128,), "float"),
        C: T.Tensor((192, 128), "float16"),
    ):
        with T.Kernel(4, threads=128) as block:
            A_shared, B_shared = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            C_local, C_shared = T.alloc_fragment((64, 64), "float"), T.alloc_shared((64, 64), "float16")
            for by, bx in T.Persistent([3, 2], 4, block):
                for i, j in T.Parallel(64, 64):
                    C_local[i, j] = Bias[bx * 64 + j]
                for k in T.Pipelined(5, num_stages=2):
                    if Mask[by, k]:
                        T.copy(A[by * 64, k * 32], A_shared)
                        T.copy(B[k * 32, bx * 64], B_shared)
                        T.gemm(A_shared, B_shared, C_local)
                T.copy(C_local, C_shared)
                T.copy(C_shared, C[by * 64, bx * 64])

    a, b, bias = new.normal(192, 160, dtype=F16), new.normal(160, 128, dtype=F16), new.normal(128)
    mask = new.integers(0, 2, 3, 5, dtype=BOOL)
    kept = a.float() * mask.repeat_interleave(64, 0).repeat_interleave(32, 1)
    assert_same(tilelang.compile(main, out_idx=-1)(a, b, mask, bias), (kept @ b.float() + bias).half())


@thorough
def test_weights_of_four_bits_are_unpacked_in_registers(new):
    def unpack(byte, half):
        return (((byte >> (half * 4)) & 15) - 8).astype("float16")

    @T.prim_func
    def main(
        X: T.Tensor((24, 128), "float16"), W: T.Tensor((64, 64), "uint8"), Yt: T.Tensor((64, 24), "float")
    ):
        with T.Kernel(1, threads=128):
            X_shared, W_shared = T.alloc_shared((32, 64), "float16"), T.alloc_shared((64, 32), "uint8")
            packed, weights = T.alloc_fragment((64, 32), "uint8"), T.alloc_fragment((64, 64), "float16")
            Y_local = T.alloc_fragment((64, 32), "float")
            T.clear(Y_local)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(X[0, k * 64], X_shared)
                T.copy(W[0, k * 32], W_shared)
                T.copy(W_shared, packed)
                for i, j in T.Parallel(64, 64):
                    weights[i, j] = unpack(packed[i, j // 2], j % 2)
                T.gemm(weights, X_shared, Y_local, transpose_B=True)
            T.copy(Y_local, Yt[0, 0])

    x, w = new.whole(24, 128, dtype=F16), new.integers(0, 256, 64, 64, dtype=U8)
    weights = torch.stack([w & 15, w >> 4], -1).view(64, 128).to(I8) - 8
    assert_same(tilelang.compile(main, out_idx=-1)(x, w), weights.float() @ x.float().T)


@thorough
def test_a_convolution_gathers_its_patches(new):
    H, W, C, K = 9, 11, 16, 40

    @T.prim_func
    def main(
        X: T.Tensor((H, W, C), "float16"),
        Filters: T.Tensor((9 * C, K), "float16"),
        Y: T.Tensor((H * W, K), "float"),
    ):
        with T.Kernel(T.ceildiv(H * W, 64), threads=128) as by:
            patches, filters = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            out = T.alloc_fragment((64, 64), "float")
            T.clear(out)
            for step in T.Pipelined(T.ceildiv(9 * C, 32), num_stages=3):
                for i, j in T.Parallel(64, 32):
                    k, m = step * 32 + j, by * 64 + i
                    h, w = m // W + k // (3 * C) - 1, m % W + k // C % 3 - 1
                    patches[i, j] = T.if_then_else(h >= 0 and w >= 0 and h < H and w < W, X[h, w, k % C], 0)
                T.copy(Filters[step * 32, 0], filters)
                T.gemm(patches, filters, out)
            T.copy(out, Y[by * 64, 0])

    x, filters = new.whole(H, W, C, dtype=F16), new.whole(3, 3, C, K, dtype=F16)
    wanted = F.conv2d(x.double().permute(2, 0, 1), filters.double().permute(3, 2, 0, 1), padding=1)
    assert_same(
        tilelang.compile(main, out_idx=-1)(x, filters.view(-1, K)), wanted.flatten(1).T.float().contiguous()
    )


@tilelang.jit(out_idx=[3, 4], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention(
    batch, heads, groups, length, dim, causal, bm=64, bn=64, stages=1, threads=128, dtype=T.float16
):
    scale = dim**-0.5 * 1.44269504
    queries, keys = ([batch, length, count, dim] for count in (heads, heads // groups))

    @T.macro
    def rescale(scores, highest, previous, factor, part, total):
        T.copy(highest, previous)
        T.fill(highest, -T.infinity("float"))
        T.reduce_max(scores, highest, dim=1, clear=False)
        for i in T.Parallel(bm):
            highest[i] = T.max(highest[i], previous[i])
        for i in T.Parallel(bm):
            factor[i] = T.exp2(previous[i] * scale - highest[i] * scale)
        for i, j in T.Parallel(bm, bn):
            scores[i, j] = T.exp2(scores[i, j] * scale - highest[i] * scale)
        T.reduce_sum(scores, part, dim=1)
        for i in T.Parallel(bm):
            total[i] = total[i] * factor[i] + part[i]

    @T.prim_func
    def main(
        Q: T.Tensor(queries, dtype),
        K: T.Tensor(keys, dtype),
        V: T.Tensor(keys, dtype),
        Out: T.Tensor(queries, dtype),
        Lse: T.Tensor([batch, heads, length], "float"),
    ):
        with T.Kernel(T.ceildiv(length, bm), heads, batch, threads=threads) as (bx, h, b):
            q, k, v = (T.alloc_shared([rows, dim], dtype) for rows in (bm, bn, bn))
            scores, weights = T.alloc_fragment([bm, bn], "float"), T.alloc_fragment([bm, bn], dtype)
            out = T.alloc_fragment([bm, dim], "float")
            highest, previous, factor, part, total = (T.alloc_fragment([bm], "float") for _ in range(5))
            T.copy(Q[b, bx * bm : (bx + 1) * bm, h, :], q)
            T.fill(out, 0)
            T.fill(total, 0)
            T.fill(highest, -T.infinity("float"))
            steps = (
                T.min(T.ceildiv(length, bn), T.ceildiv((bx + 1) * bm, bn))
                if causal
                else T.ceildiv(length, bn)
            )
            for s in T.Pipelined(steps, num_stages=stages):
                T.copy(K[b, s * bn : (s + 1) * bn, h // groups, :], k)
                for i, j in T.Parallel(bm, bn):
                    is_seen = bx * bm + i >= s * bn + j if causal else s * bn + j < length
                    scores[i, j] = T.if_then_else(is_seen, 0, -T.infinity(scores.dtype))
                T.gemm(q, k, scores, transpose_B=True, policy=ROWS)
                rescale(scores, highest, previous, factor, part, total)
                T.copy(scores, weights)
                for i, j in T.Parallel(bm, dim):
                    out[i, j] *= factor[i]
                T.copy(V[b, s * bn : (s + 1) * bn, h // groups, :], v)
                T.gemm(weights, v, out, policy=ROWS)
            for i, j in T.Parallel(bm, dim):
                out[i, j] /= total[i]
            T.copy(out, Out[b, bx * bm : (bx + 1) * bm, h, :])
            for i in T.Parallel(bm):
                total[i] = T.log2(total[i]) + highest[i] * scale
            T.copy(total, Lse[b, h, bx * bm : (bx + 1) * bm])

    return main


def reference_attention(q, k, v, causal):
    q, k, v = (each.float().transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize(
    ("length", "dim", "causal", "settings"),
    [
        (100, 64, True, {}),
        pytest.param(150, 128, False, {"bm": 128, "bn": 128}, marks=thorough),
        pytest.param(70, 32, False, {"bm": 32, "bn": 32, "stages": 2}, marks=thorough),
        pytest.param(130, 96, True, {"threads": 256, "stages": 3}, marks=thorough),
    ],
    ids=str,
)
def test_attention_with_grouped_heads(new, length, dim, causal, settings):
    q, k, v = (new.normal(1, length, heads, dim, dtype=F16) for heads in (2, 1, 1))
    out, _ = attention(1, 2, 2, length, dim, causal, **settings)(q, k, v)
    assert_same(out, reference_attention(q, k, v, causal).half().contiguous(), tolerance=1e-2)


@thorough
def test_attentions_backward_pass(new):
    length, dim, bm, bn = 128, 64, 64, 32
    Heads, Rows = T.Tensor([1, length, 1, dim], "float16"), T.Tensor([1, 1, length], "float")
    Sums = T.Tensor([1, length, 1, dim], "float")

    @T.prim_func
    def main(Q: Heads, K: Heads, V: Heads, dO: Heads, Lse: Rows, Delta: Rows, dQ: Sums, dK: Sums, dV: Sums):
        with T.Kernel(length // bm, threads=128) as by:
            k, v, q, do = (T.alloc_shared([rows, dim], "float16") for rows in (bm, bm, bn, bn))
            lse, delta = T.alloc_shared([bn], "float"), T.alloc_shared([bn], "float")
            p, ds = T.alloc_fragment([bm, bn], "float"), T.alloc_fragment([bm, bn], "float")
            p16, ds16 = T.alloc_fragment([bm, bn], "float16"), T.alloc_fragment([bm, bn], "float16")
            ds_shared = T.alloc_shared([bm, bn], "float16")
            dk, dv, dq = (T.alloc_fragment([rows, dim], "float") for rows in (bm, bm, bn))
            T.copy(K[0, by * bm : (by + 1) * bm, 0, :], k)
            T.copy(V[0, by * bm : (by + 1) * bm, 0, :], v)
            T.clear(dk)
            T.clear(dv)
            for s in T.Pipelined(T.floordiv(by * bm, bn), length // bn, num_stages=2):
                T.copy(Q[0, s * bn : (s + 1) * bn, 0, :], q)
                T.clear(p)
                T.gemm(k, q, p, transpose_B=True, policy=ROWS)
                T.copy(Lse[0, 0, s * bn : (s + 1) * bn], lse)
                for i, j in T.Parallel(bm, bn):
                    p[i, j] = (
                        T.exp2(p[i, j] * dim**-0.5 * 1.44269504 - lse[j]) if by * bm + i <= s * bn + j else 0
                    )
                T.copy(dO[0, s * bn : (s + 1) * bn, 0, :], do)
                T.clear(ds)
                T.gemm(v, do, ds, transpose_B=True, policy=ROWS)
                T.copy(p, p16)
                T.gemm(p16, do, dv, policy=ROWS)
                T.copy(Delta[0, 0, s * bn : (s + 1) * bn], delta)
                for i, j in T.Parallel(bm, bn):
                    ds16[i, j] = p[i, j] * (ds[i, j] - delta[j]) * dim**-0.5
                T.gemm(ds16, q, dk, policy=ROWS)
                T.copy(ds16, ds_shared)
                T.clear(dq)
                T.gemm(ds_shared, k, dq, transpose_A=True)
                for i, j in T.Parallel(bn, dim):
                    T.atomic_add(dQ[0, s * bn + i, 0, j], dq[i, j])
            T.copy(dk, dK[0, by * bm : (by + 1) * bm, 0, :])
            T.copy(dv, dV[0, by * bm : (by + 1) * bm, 0, :])

    q, k, v, do = new.normal(4, 1, length, 1, dim, dtype=F16)
    out, lse = attention(1, 1, 1, length, dim, True)(q, k, v)
    dq, delta = torch.zeros_like(q).float(), (out.float() * do).sum(-1).view(1, 1, length)
    dk, dv = tilelang.compile(main, out_idx=[7, 8])(q, k, v, do, lse, delta, dq)
    leaves = [each.float().requires_grad_() for each in (q, k, v)]
    wanted = torch.autograd.grad(reference_attention(*leaves, True), leaves, do.float())
    for got, gradient in zip((dq, dk, dv), wanted, strict=True):
        assert_same(got, gradient, tolerance=2e-2, strides=False)


@thorough
def test_decoding_from_pages_with_scores_through_shared_memory(new):
    heads, dim, page = 16, 64, 32

    @T.prim_func
    def main(
        Q: T.Tensor([2, heads, dim], "float16"),
        Pages: T.Tensor([8, page, dim], "float16"),
        Table: T.Tensor([2, 4], "int32"),
        Lengths: T.Tensor([2], "int32"),
        Out: T.Tensor([2, heads, dim], "float"),
    ):
        with T.Kernel(2, threads=128) as b:
            q, kv, p = (
                T.alloc_shared(shape, "float16") for shape in ([heads, dim], [page, dim], [heads, page])
            )
            scores, out = T.alloc_fragment([heads, page], "float"), T.alloc_fragment([heads, dim], "float")
            highest, factor, part, total = (T.alloc_fragment([heads], "float") for _ in range(4))
            T.copy(Q[b, :, :], q)
            T.clear(out)
            T.clear(total)
            T.fill(highest, -T.infinity("float"))
            for s in T.Pipelined(T.ceildiv(Lengths[b], page), num_stages=2):
                T.copy(Pages[Table[b, s], :, :], kv)
                T.gemm(q, kv, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullCol, clear_accum=True)
                for i, j in T.Parallel(heads, page):
                    scores[i, j] = scores[i, j] / 8 if s * page + j < Lengths[b] else -T.infinity("float")
                T.copy(highest, factor)
                T.reduce_max(scores, highest, dim=1, clear=False)
                for i, j in T.Parallel(heads, page):
                    scores[i, j] = T.exp(scores[i, j] - highest[i])
                T.reduce_sum(scores, part, dim=1)
                T.copy(scores, p)
                for i in T.Parallel(heads):
                    factor[i] = T.exp(factor[i] - highest[i])
                    total[i] = total[i] * factor[i] + part[i]
                for i, j in T.Parallel(heads, dim):
                    out[i, j] *= factor[i]
                T.gemm(p, kv, out, policy=T.GemmWarpPolicy.FullCol)
            for i, j in T.Parallel(heads, dim):
                Out[b, i, j] = out[i, j] / total[i]

    q, pages = new.normal(2, heads, dim, dtype=F16), new.normal(8, page, dim, dtype=F16)
    table, lengths = new.of([[5, 0, 3, 7], [2, 6, 1, 4]], I32), new.of([100, 33], I32)
    out = tilelang.compile(main, out_idx=-1)(q, pages, table, lengths)
    for b, length in enumerate(lengths.tolist()):
        kv = pages[table[b].long()].flatten(0, 1)[:length].float()
        assert_same(out[b], (q[b].float() @ kv.T / 8).softmax(1) @ kv, tolerance=1e-2)


@thorough
def test_linear_attention_keeps_its_state_in_a_fragment(new):
    Sequence = T.Tensor([192, 64], "float16")

    @T.prim_func
    def main(Q: Sequence, K: Sequence, V: Sequence, Out: T.Tensor([192, 64], "float")):
        with T.Kernel(1):
            q, k, v, s_shared, h_shared = (T.alloc_shared([64, 64], "float16") for _ in range(5))
            h, s, o = (T.alloc_fragment([64, 64], "float") for _ in range(3))
            T.clear(h)
            for c in T.Pipelined(0, 3, num_stages=2):
                for row, column in T.Parallel(64, 64):
                    q[row, column] = Q[c * 64 + row, column] * 0.125
                T.copy(K[c * 64 : (c + 1) * 64, :], k)
                T.copy(V[c * 64 : (c + 1) * 64, :], v)
                T.gemm(q, k, s, clear_accum=True, transpose_B=True)
                for row, column in T.Parallel(64, 64):
                    s_shared[row, column] = T.if_then_else(row >= column, s[row, column], 0)
                T.gemm(s_shared, v, o, clear_accum=True)
                T.copy(h, h_shared)
                T.gemm(k, v, h, transpose_A=True)
                T.gemm(q, h_shared, o)
                T.copy(o, Out[c * 64 : (c + 1) * 64, :])

    q, k, v = new.normal(3, 192, 64, dtype=F16)
    wanted = (q.float() / 8 @ k.float().T).tril() @ v.float()
    assert_same(tilelang.compile(main, out_idx=-1)(q, k, v), wanted, tolerance=1e-2)


@thorough
def test_a_pipeline_by_hand_multiplies_slices_of_one_buffer(new):
    @T.prim_func
    def main(
        A: T.Tensor((64, 128), "float16"),
        B: T.Tensor((2, 64, 128), "float16"),
        C: T.Tensor((64, 64), "float"),
        Sums: T.Tensor((64,), "float"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 128), "float16"), T.alloc_shared((2, 64, 64), "float16")
            gate, up = T.alloc_fragment((64, 64), "float"), T.alloc_fragment((64, 64), "float")
            sums = T.alloc_fragment((64,), "float")
            T.clear(gate)
            T.clear(up)
            T.copy(A, a)
            for k in T.serial(2):
                T.copy(B[:, :, k * 64 : (k + 1) * 64], b)
                T.gemm(a[:, k * 64 : (k + 1) * 64], b[0, :, :], gate, transpose_B=True)
                T.gemm(a[:, k * 64 : (k + 1) * 64], b[1, :, :], up, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                up[i, j] *= T.sigmoid(gate[i, j])
            T.reduce_sum(up, sums, dim=0)
            T.copy(sums, Sums)
            for i, j in T.Parallel(64, 64):
                C[j, i] = up[i, j]

    a, b = new.normal(64, 128, dtype=F16), new.normal(2, 64, 128, dtype=F16)
    gate, up = a.float() @ b.float().mT
    c, sums = tilelang.compile(main, out_idx=[2, 3])(a, b)
    assert_same(c, (up * gate.sigmoid()).T.contiguous(), tolerance=1e-3)
    assert_same(sums, (up * gate.sigmoid()).sum(0), tolerance=1e-3)
