"""T.gemm and T.Pipelined."""

import pytest
import torch
import torch.nn.functional as F

from tile_harness import assert_equal, build, on_both_gpus, product, thorough, whole_numbers
from warpweld import tile as T


def matmul(size, tile, threads=128, stages=2, dtype="float16", sums="float32", flip="", policy="Square"):
    (M, N, K), (m, n, k) = size, tile
    flip_a, flip_b = "a" in flip, "b" in flip

    @T.prim_func
    def kernel(
        A: T.Tensor((K, M) if flip_a else (M, K), dtype),
        B: T.Tensor((N, K) if flip_b else (K, N), dtype),
        C: T.Tensor((M, N), "int32" if sums == "int32" else dtype),
    ):
        with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=threads) as (bx, by):
            a = T.alloc_shared((k, m) if flip_a else (m, k), dtype)
            b = T.alloc_shared((n, k) if flip_b else (k, n), dtype)
            c = T.alloc_fragment((m, n), sums)
            T.use_swizzle(2)
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(K, k), num_stages=stages):
                T.copy(A[step * k, by * m] if flip_a else A[by * m, step * k], a)
                T.copy(B[bx * n, step * k] if flip_b else B[step * k, bx * n], b)
                T.gemm(a, b, c, flip_a, flip_b, policy=getattr(T.GemmWarpPolicy, policy))
            T.copy(c, C[by * m, bx * n])

    return kernel


def run_matmul(device, gpu, size, tile, symbolic=False, **options):
    (M, N, K), flip = size, options.get("flip", "")
    a, b = (whole_numbers(device, *s, dtype=options.get("dtype", "float16")) for s in ((M, K), (K, N)))
    kernel = build(matmul([T.symbolic(n) for n in "MNK"] if symbolic else size, tile, **options), gpu)
    arguments = a.T.contiguous() if "a" in flip else a, b.T.contiguous() if "b" in flip else b
    assert_equal(kernel(*arguments), product(a, b))
    return kernel.get_binaries(*arguments)[0].ptx


@on_both_gpus
@pytest.mark.parametrize("flip", ["", "ab", thorough("a"), thorough("b")])
def test_a_ragged_product_uses_the_matrix_units_and_asynchronous_copies(device, gpu, flip):
    ptx = run_matmul(device, gpu, (136, 72, 152), (64, 64, 32), stages=3, flip=flip)
    assert all(
        word in ptx for word in (("mma.sync", "cp.async.cg") if gpu else ("wgmma", "cp.async.bulk.tensor"))
    )


@on_both_gpus
@pytest.mark.parametrize(
    ("size", "tile", "options"),
    [
        ((65, 67, 69), (64, 32, 32), {"symbolic": True, "dtype": "bfloat16"}),
        ((70, 50, 40), (32, 24, 16), {"threads": 96}),
        ((20, 20, 20), (12, 10, 7), {"threads": 50, "dtype": "float32"}),
        thorough((128, 128, 64), (64, 128, 32), {"threads": 256, "stages": 1}),
        thorough((128, 128, 64), (64, 64, 64), {"threads": 256, "stages": 0, "policy": "FullCol"}),
        thorough((256, 128, 96), (256, 64, 32), {"threads": 256, "stages": 5, "flip": "a"}),
        thorough((192, 80, 96), (192, 80, 48), {"threads": 384}),
        thorough((128, 96, 80), (128, 96, 16), {"threads": 256, "flip": "b", "sums": "float16"}),
        thorough((64, 512, 32), (64, 512, 16), {"threads": 256}),
        thorough((64, 16, 512), (64, 8, 256), {"flip": "b"}),
        thorough((66, 70, 74), (64, 64, 32), {"stages": 3}),
        thorough((72, 80, 88), (64, 64, 32), {"symbolic": True}),
        thorough((16, 16, 32), (16, 8, 16), {"threads": 256}),
        thorough((3, 64, 64), (1, 64, 32), {}),
        thorough((40, 64, 64), (32, 32, 32), {"dtype": "int8", "sums": "int32", "flip": "b"}),
        thorough((40, 40, 40), (32, 32, 16), {"dtype": "float64", "sums": "float64", "flip": "a"}),
        thorough((64, 64, 64), (64, 64, 32), {"dtype": "float32"}),
    ],
    ids=str,
)
def test_products_of_any_shape_and_dtype(device, gpu, size, tile, options):
    run_matmul(device, gpu, size, tile, **options)


@pytest.mark.parametrize("flip", ["b", thorough("a")])
@pytest.mark.parametrize(("dtype", "sums", "form"), [("int8", "int32", "s8"), ("float32", "float32", "tf32")])
def test_int8_and_under_fast_maths_float32_use_the_matrix_units(device, flip, dtype, sums, form):
    a, b = whole_numbers(device, 48, 96, dtype=dtype) * 42, whole_numbers(device, 96, 48, dtype=dtype) * 41
    function = matmul((48, 48, 96), (32, 48, 32), dtype=dtype, sums=sums, flip=flip)
    kernel = T.compile(function, out_idx=-1, pass_configs={T.PassConfigKey.TL_ENABLE_FAST_MATH: True})
    arguments = (a.T.contiguous(), b) if flip == "a" else (a, b.T.contiguous())
    assert_equal(kernel(*arguments), product(a, b))
    assert f"{form}.{form}" in kernel.get_binaries(*arguments)[0].ptx
    assert "mma<float>" not in build(function).get_kernel_source()


@on_both_gpus
@pytest.mark.parametrize("stages", [3, thorough(1)])
def test_a_sparse_loop_fetches_only_the_tiles_that_it_wants(device, gpu, stages):
    @T.prim_func
    def kernel(
        A: T.Tensor((64, 224), "float16"), Mask: T.Tensor((7,), "bool"), C: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(7, num_stages=stages):
                if Mask[k]:
                    T.copy(A[0, k * 32], a)
                    T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    a, mask = (
        whole_numbers(device, 64, 224, dtype="float16"),
        torch.tensor([0, 1, 1, 0, 0, 0, 1], device=device).bool(),
    )
    compiled = build(kernel, gpu)
    assert_equal(compiled(a, mask), product(a * mask.repeat_interleave(32), a.T))
    assert stages == 1 or "stage" in compiled.get_kernel_source(a, mask)


@on_both_gpus
def test_a_left_operand_stays_in_registers_through_a_loop(device, gpu):
    @T.prim_func
    def kernel(
        A: T.Tensor((64, 64), "float16"), B: T.Tensor((320, 64), "float16"), C: T.Tensor((64, 320), "float32")
    ):
        with T.Kernel(1):
            a, b = T.alloc_fragment((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(B[k * 64, 0], b)
                T.clear(c)
                T.gemm(a, b, c, transpose_B=True)
                T.copy(c, C[0, k * 64])

    a, b = whole_numbers(device, 64, 64, dtype="float16"), whole_numbers(device, 320, 64, dtype="float16")
    assert_equal(build(kernel, gpu)(a, b), product(a, b.T))


@on_both_gpus
def test_a_block_runs_a_pipeline_again_for_each_of_its_tiles(device, gpu):
    @T.prim_func
    def kernel(
        A: T.Tensor((192, 160), "float16"),
        B: T.Tensor((160, 32), "float16"),
        C: T.Tensor((192, 32), "float16"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c, out = T.alloc_fragment((64, 32), "float32"), T.alloc_shared((64, 32), "float16")
            for row in T.serial(3):
                T.clear(c)
                for k in T.Pipelined(row * row, 5 * (row != 1), num_stages=3):
                    T.copy(A[row * 64, k * 32], a)
                    T.copy(B[k * 32, 0], b)
                    T.gemm(a, b, c)
                T.copy(c, out)
                T.copy(out, C[row * 64, 0])

    a, b = whole_numbers(device, 192, 160, dtype="float16"), whole_numbers(device, 160, 32, dtype="float16")
    wanted = [product(a[:64], b), 0 * product(a[:64], b), product(a[128:, 128:], b[128:])]
    assert_equal(build(kernel, gpu)(a, b), torch.cat(wanted))


@pytest.mark.parametrize("dtype", ["float32", thorough("float16"), thorough("bfloat16")])
def test_split_k_adds_atomically(device, dtype):
    @T.prim_func
    def kernel(
        A: T.Tensor((60, 64), "float16"), B: T.Tensor((64, 40), "float16"), C: T.Tensor((60, 40), dtype)
    ):
        with T.Kernel(2, 2) as (bx, part):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 32), "float16")
            c = T.alloc_fragment((64, 32), "float32")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, part * 32 + k * 16], a)
                T.copy(B[part * 32 + k * 16, bx * 32], b)
                T.gemm(a, b, c, clear_accum=k == 0)
            T.atomic_add(C[0, bx * 32], c)

    a, b = whole_numbers(device, 60, 64, dtype="float16"), whole_numbers(device, 64, 40, dtype="float16")
    c = torch.ones(60, 40, dtype=getattr(torch, dtype), device=device)
    build(kernel, out_idx=None)(a, b, c)
    assert_equal(c, product(a, b) + 1)


@on_both_gpus
@pytest.mark.parametrize("weights_are_left", [True, thorough(False)])
def test_packed_weights_are_unpacked_in_registers(device, gpu, weights_are_left):
    @T.prim_func
    def kernel(
        X: T.Tensor((64, 128), "float16"), W: T.Tensor((64, 64), "uint8"), Y: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1):
            x, packed = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 32), "uint8")
            held, w = T.alloc_fragment((64, 32), "uint8"), T.alloc_fragment((64, 64), "float16")
            y = T.alloc_fragment((64, 64), "float32")
            T.clear(y)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(X[0, k * 64], x)
                T.copy(W[0, k * 32], packed)
                T.copy(packed, held)
                for i, j in T.Parallel(64, 64):
                    w[i, j] = ((held[i, j // 2] >> (j % 2 * 4)) & 15) - 8
                T.gemm(w if weights_are_left else x, x if weights_are_left else w, y, transpose_B=True)
            T.copy(y, Y)

    x, packed = (
        whole_numbers(device, 64, 128, dtype="float16"),
        torch.randint(256, (64, 64), dtype=torch.uint8, device=device),
    )
    w = torch.stack([packed & 15, packed >> 4], -1).flatten(1).int() - 8
    assert_equal(build(kernel, gpu)(x, packed), product(w, x.T) if weights_are_left else product(x, w.T))


@on_both_gpus
def test_operands_are_slices_and_a_result_is_used_against_its_layout(device, gpu):
    @T.prim_func
    def kernel(
        A: T.Tensor((2, 64, 64), "float16"),
        Bias: T.Tensor((32,), "float32"),
        C: T.Tensor((64, 32), "float32"),
    ):
        with T.Kernel(1):
            a, left = T.alloc_shared((2, 64, 64), "float16"), T.alloc_fragment((64, 32), "float16")
            c, bias = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((32,), "float32")
            rolled, columns = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((32,), "float32")
            T.copy(A, a)
            T.copy(Bias, bias)
            T.copy(A[0, :, 16:48], left)
            for i, j in T.Parallel(64, 32):
                c[i, j] = bias[j]
            for half in T.serial(2):
                T.gemm(left, a[half, 32:, half * 32 : half * 32 + 32], c, transpose_B=True)
            T.reduce_max(c, columns, dim=0)
            for i, j in T.Parallel(64, 32):
                rolled[i, j] = c[(i + 1) % 64, j] + c[i, j] - columns[j]
            T.copy(rolled, C)

    a, bias = whole_numbers(device, 2, 64, 64, dtype="float16"), whole_numbers(device, 32)
    c = bias + product(a[0, :, 16:48], (a[0, 32:, :32] + a[1, 32:, 32:]).T)
    assert_equal(build(kernel, gpu)(a, bias), c.roll(-1, 0) + c - c.amax(0))


def attention(length, dim, rows, keys, threads, stages, policy):
    Heads = T.Tensor((1, length, 2, dim), "float16")

    @T.prim_func
    def kernel(Q: Heads, K: Heads, V: Heads, Out: Heads):
        with T.Kernel(T.ceildiv(length, rows), 2, threads=threads) as (bx, h):
            q, k, v = [T.alloc_shared((n, dim), "float16") for n in (rows, keys, keys)]
            s, p = T.alloc_fragment((rows, keys), "float32"), T.alloc_fragment((rows, keys), "float16")
            o = T.alloc_fragment((rows, dim), "float32")
            top, last, part, total = [T.alloc_fragment((rows,), "float32") for _ in range(4)]
            T.copy(Q[0, bx * rows : (bx + 1) * rows, h, :], q)
            T.fill(o, 0)
            T.fill(total, 0)
            T.fill(top, -T.infinity("float32"))
            for n in T.Pipelined(
                T.min(T.ceildiv(length, keys), T.ceildiv((bx + 1) * rows, keys)), num_stages=stages
            ):
                T.copy(K[0, n * keys : (n + 1) * keys, h, :], k)
                for i, j in T.Parallel(rows, keys):
                    s[i, j] = T.if_then_else(bx * rows + i >= n * keys + j, 0, -T.infinity(s.dtype))
                T.gemm(q, k, s, transpose_B=True, policy=policy)
                T.copy(top, last)
                T.reduce_max(s, top, dim=1, clear=False)
                for i, j in T.Parallel(rows, keys):
                    s[i, j] = T.exp(s[i, j] - top[i])
                T.reduce_sum(s, part, dim=1)
                for i in T.Parallel(rows):
                    total[i] = total[i] * T.exp(last[i] - top[i]) + part[i]
                T.copy(s, p)
                for i, j in T.Parallel(rows, dim):
                    o[i, j] *= T.exp(last[i] - top[i])
                T.copy(V[0, n * keys : (n + 1) * keys, h, :], v)
                T.gemm(p, v, o, policy=policy)
            for i, j in T.Parallel(rows, dim):
                o[i, j] /= total[i]
            T.copy(o, Out[0, bx * rows : (bx + 1) * rows, h, :])

    return kernel


@on_both_gpus
@pytest.mark.parametrize(
    ("dim", "rows", "keys", "threads", "stages", "policy"),
    [
        (32, 64, 32, 128, 1, "FullRow"),
        thorough(64, 64, 64, 256, 2, "FullCol"),
        thorough(80, 128, 32, 128, 2, "Square"),
        thorough(128, 128, 64, 256, 3, "FullRow"),
        thorough(64, 16, 32, 128, 2, "Square"),
    ],
)
def test_causal_attention_over_slices_of_heads(device, gpu, dim, rows, keys, threads, stages, policy):
    q, k, v = torch.randn(3, 1, 150, 2, dim, device=device).mul(0.5).half()
    kernel = build(
        attention(T.symbolic("length"), dim, rows, keys, threads, stages, getattr(T.GemmWarpPolicy, policy)),
        gpu,
    )
    wanted = F.scaled_dot_product_attention(
        *(x.transpose(1, 2).float() for x in (q, k, v)), is_causal=True, scale=1.0
    )
    torch.testing.assert_close(kernel(q, k, v).float(), wanted.transpose(1, 2), rtol=2e-3, atol=2e-3)


@pytest.mark.host
@pytest.mark.parametrize("arch", ["sm_90", *map(thorough, ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])])
def test_a_product_assembles_without_spills(arch):
    [binary] = build(matmul((4096, 4096, 4096), (128, 128, 32), stages=3)).get_binaries(arch=arch)
    assert binary.spill_bytes == 0
    assert ("wgmma" in binary.ptx) == (arch == "sm_90")
