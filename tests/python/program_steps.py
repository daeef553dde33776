"""What random programs are made of. A step takes a program and the name of a value, and adds a statement or a few."""

import math

import torch


def axis_of(p, x):
    return p.random.randrange(p[x].ndim)


def axes_of(p, x):
    rank = p[x].ndim
    some = sorted(p.random.sample(range(rank), p.random.randint(1, rank)))
    return tuple(p.pick([rank - 1], [0], some, some))


def place(p, size):
    return p.pick(0, 1, 4, 8, size // 2, size - 1, p.random.randrange(size)) % size


def subscript(p, x):
    parts = [":"] * p[x].ndim
    for axis in {axis_of(p, x) for _ in range(p.pick(1, 1, 2))}:
        size = p[x].shape[axis]
        start, cut = place(p, size), place(p, size) or 1
        parts[axis] = p.pick(
            f"{start}:", f":-{cut}", f"{start}::{p.pick(2, 3)}", f"{start % 3}:{cut + 2}", f"{start}"
        )
    return f"[{', '.join(parts)}]"


def positions(p, x, axis, shape, source=None):
    """Within this axis of `x`: from an argument, by counting, or from the values of `source`."""
    size = f"{x}.size({axis})"
    if p.chance(0.5):
        return p.indices(shape, size)
    if source and p.exact and p.chance(0.6):
        return f"({source}.long() % {size})"
    return f"((torch.arange(torch.Size({shape}).numel(), device={x}.device).view({shape}) * 7 + 3) % {size})"


# Movement


def permute(p, x):
    p.add(f"{x}.permute({p.random.sample(range(p[x].ndim), p[x].ndim)})")


def reshape(p, x):
    count, axis = p[x].numel(), axis_of(p, x)
    factor = p.pick(*[n for n in range(1, 131) if count % n == 0][::-1])
    moved = p.pick(x, f"{x}.transpose({axis}, -1)", f"{x}.transpose(0, -1)")
    general = [f"reshape({x}.size({axis}), -1)", f"flatten({axis // 2}, {axis})", f"reshape({x}.shape)"]
    fixed = [
        f"reshape({factor}, -1)",
        f"reshape(-1, {factor})",
        f"reshape(-1, {math.gcd(count // factor, 12)}, {factor})",
    ]
    p.add(f"{moved}.{p.pick(*general, 'contiguous()', *fixed * (not p.dynamic) * 2)}")


def cut(p, x):
    p.add(x + subscript(p, x))


def rearrange(p, x):
    axis = axis_of(p, x)
    size = p[x].shape[axis]
    p.add(
        p.pick(
            f"{x}.flip({axes_of(p, x)})",
            f"{x}.flip({axis})",
            f"{x}.roll({place(p, size) - p.pick(0, size)}, {axis})",
            f"{x}.roll({place(p, size)}, {axis})",
            f"{x}.roll({place(p, p[x].numel())})",
            f"{x}.unsqueeze({axis}).expand(*{[-1] * axis}, 3, *{[-1] * (p[x].ndim - axis)})",
            f"{x}.repeat({[p.pick(1, 2, 3) if each == axis else 1 for each in range(p[x].ndim)]})",
            f"{x}.repeat_interleave({p.pick(2, 3, 4)}, {axis})",
            f"{x}.unfold({axis}, {p.pick(2, 3, 4, 8)}, {p.pick(1, 2, 3, 4)})",
            f"{x}.diagonal({p.pick(0, 1, -2)}, {axis}, {axis - 1})",
            f"{x}.{p.pick('tril', 'triu')}({p.pick(0, 1, -3, 8)})",
        )
    )


def pad(p, x):
    amounts = [
        p.pick(0, 0, 1, 2, 3, 4, 8, -1, 999 * p.is_long)
        for _ in range(2 * p.random.randint(1, min(p[x].ndim, 3)))
    ]
    if p.chance(0.3) and p[x].is_floating_point():
        mode = p.pick("reflect", "replicate", "circular")
        p.add(f"F.pad({x}[None], {[abs(n) for n in amounts[: 2 * max(p[x].ndim - 1, 1)]]}, {mode!r})[0]")
    else:
        p.add(f"F.pad({p.pick(x, x, f'{x}.transpose(0, -1)')}, {amounts}, value={p.pick(0, 2)})")


def concatenate(p, x):
    axis = axis_of(p, x)
    sources = [x, x, f"({x} + 1)", p.partner(x, broadcasts=False)]
    count = p.pick(2, 2, 2, 3, 4, 7, 9)
    if p.chance(0.25):
        return p.add(
            f"torch.stack([{', '.join(p.pick(*sources) for _ in range(count))}], {p.pick(axis, -1)})"
        )
    size, before = p[x].shape[axis], ":, " * axis
    starts = [place(p, size) for _ in range(count)]
    ends = ["", ""] * (count < 5) + [1, 2, 4, 5, 16]
    pieces = [
        f"{p.pick(*sources)}[{before}{start}:{(end := p.pick(*ends)) and start + end}]" for start in starts
    ]
    p.add(f"torch.cat([{', '.join(pieces)}], {axis})")


def assign(p, x):
    part = subscript(p, x)
    patch = p.partner(x + part) if p.evaluate(x + part)[0].numel() else "2"
    if copy := p.add(f"{x} + 1"):
        p.update(f"{copy}{part} = {patch}", copy)


def look_up(p, x):
    axis, few = axis_of(p, x), p.pick([1], [3], [8], [33])
    y = p.pick(
        lambda: f"{x}.gather({axis}, {positions(p, x, axis, f'{x}.shape', x)})",
        lambda: f"{x}.index_select({axis}, {positions(p, x, axis, str(few))})",
        lambda: f"{x}[{':, ' * axis}{positions(p, x, axis, str(p.pick(few, [2, *few])))} - {p.pick(0, 1)}]",
        lambda: f"{x}[{positions(p, x, 0, str(few))}, ..., {positions(p, x, -1, str(few))}]",
    )
    p.add(y())


def scatter(p, x):
    axis = axis_of(p, x)
    base, source = p.summable(x, None), p.summable(p.partner(x, broadcasts=False), None)
    if p.exact and not (base == x and source.isalnum() and p[x].dtype == p[source].dtype):
        base, source = f"{x}.double()", f"{source}.double()"
    distinct = f"torch.arange({x}.size({axis}), device={x}.device).flip(0)"
    y = p.pick(
        lambda: f"{base}.scatter_add({axis}, {positions(p, x, axis, f'{x}.shape', x)}, {source})",
        lambda: f"{base}.index_add({axis}, {positions(p, x, axis, f'[{x}.size({axis})]')}, {source})",
        lambda: f"{base}.index_copy({axis}, {distinct}, {source})",
        lambda: f"{x}.index_fill({axis}, {positions(p, x, axis, '[3]')}, 3)",
        lambda: f"{x}.scatter({axis}, {positions(p, x, axis, f'{x}.shape', x)}, 5)",
    )
    p.add(y())


def pool(p, x):
    window = f"{p.pick(2, 3, (1, 3), 7)}, {p.pick(1, 2, 3)}, {p.pick(0, 0, 1)}, ceil_mode={p.chance(0.3)}"
    wide = x if p[x].dtype == torch.float64 else f"{x}.float()"
    image = f"{wide}.reshape(-1, *{x}.shape[-2:])"
    p.add(
        p.pick(
            f"F.avg_pool2d({image}, {window}, divisor_override=1)",
            *[f"F.max_pool2d({image}, {window})"] * p.exact,
        )
    )


def call_library(p, x):
    """Its operands must be in memory, and outlive any update until it has run."""
    p.add(f"{x}.double() @ {x}.double().flatten()[:{x}.size(-1), None].clamp(-1, 1)")


# Arithmetic that is exact


def combine(p, x):
    y = p.partner(x)
    if not p.exact:
        return p.add(p.pick(f"{x} + {y}", f"{x} * {y}.tanh()", f"{x} - {y} * 0.5"))
    p.add(
        p.pick(
            f"{x} + {y}",
            f"{x} - {y}",
            f"{x}.float() * {y}",
            f"torch.maximum({x}, {y})",
            f"{x}.long() {p.pick('//', '%')} ({y}.long().abs() + 1)",
            f"{y}.int().fmod({x}.int() | 1)",
            f"torch.where({y} > 1, {x}, -{y})",
            f"{x}.masked_fill({y} < 2, 5)",
        )
    )


def convert(p, x):
    dtype = p.pick("float32", "bfloat16", "float16", "int32", "int64", "float64")
    p.add(
        p.pick(
            f"{x}.to(torch.{dtype})",
            f"{x}.int().to(torch.int8)",
            f"({x} > 2).to(torch.{dtype})",
            f"{x} * 2",
            f"({x}.float() + 0).view(torch.int32) >> 20",
        )
    )


def reduction(p, x, axes, keep):
    total = f"{p.summable(x, axes)}.sum({axes}, {keep})"
    if not p.exact:
        return p.pick(
            f"{x}.mean({axes}, {keep})", f"{x}.logsumexp({axes}, {keep})", f"{x}.var({axes}, False, {keep})"
        )
    return p.pick(
        total,
        total,
        total,
        f"{x}.{p.pick('amax', 'amin')}({axes}, {keep})",
        f"{x}.{p.pick('argmax', 'argmin')}({axes[-1]}, {keep})",
        f"torch.add(*{x}.max({axes[0]}, {keep})).long()",
        f"({x} > 8).{p.pick('any', 'all', 'sum')}({axes}, {keep}).int()",
        f"{x}.argmax()",
    )


def reduce(p, x):
    p.add(reduction(p, x, axes_of(p, x), p.chance(0.5)))


def reduce_pairs(p, x):
    """Each of some points with each of the others."""
    points = f"{x}[..., :{p.pick(2, 3, 8)}]"
    if pairs := p.add(f"{points}[:40].unsqueeze(1) {p.pick('-', '+')} {points}[-33:]"):
        p.add(reduction(p, pairs, (p[pairs].ndim - 1,), p.chance(0.5)))


def reduce_and_spread(p, x):
    """Once or twice, as a norm or a softmax does."""
    axes = axes_of(p, x)
    for _ in range(p.pick(1, 1, 2)):
        if x and (result := p.add(reduction(p, x, axes, True))):
            x = p.add(f"{x} - {result}" + f".to({x}.dtype)" * p[x].is_floating_point())


def spread_and_rearrange(p, x):
    """Several inner axes are reduced, and the result lies otherwise than its data."""
    axes = p.pick(tuple(range(p.random.randrange(p[x].ndim), p[x].ndim)), (0, *range(2, p[x].ndim)))
    statistic = p.add(reduction(p, x, axes, True))
    if y := statistic and p.add(f"{x} - {statistic}"):
        p.add(
            p.pick(
                f"{y}.flip({axes_of(p, y)})",
                f"{y}.transpose({axis_of(p, y)}, -1).contiguous()",
                f"{y} + {p.partner(y)}",
            )
        )


def reduce_both_ways(p, x):
    """Along rows and down columns, as the gradient of a norm does."""
    inner = p.random.randrange(1, max(p[x].ndim, 2))
    rows = p.add(reduction(p, x, tuple(range(inner, p[x].ndim)) or (0,), True))
    spread = rows and p.add(f"{x} - {rows}")
    columns = tuple(range(p.pick(0, inner - 1), inner))
    for _ in range(p.pick(1, 2, 2, 5)):
        source = p.add(f"{p.pick(x, spread or x)} + {p.partner(x)}")
        if source:
            p.add(reduction(p, source, columns, False))


def reshape_normalised_rows(p, x):
    """Rows that have met their statistic are cut, joined or summed, which the same kernel may do."""
    last = (p[x].ndim - 1,)
    statistic = p.add(reduction(p, x, last, True))
    if not (y := statistic and p.add(f"{x} - {statistic}")):
        return
    start, other, axis = (
        place(p, p[y].shape[-1]),
        p.partner(y, broadcasts=False),
        p.pick(-1, -1, axis_of(p, y)),
    )
    for _ in range(p.pick(1, 1, 2)):
        part = p.pick(f"[..., {start}:]", f"[..., :{start + 1}]", "[..., :-1]", "[..., ::2]")
        pieces = p.random.sample([y, p.pick(other, f"({other} + 1)", y) + p.pick("", part) * (axis == -1)], 2)
        p.add(
            p.pick(
                f"{y}{part} + 1",
                f"{y}{part} + {p.partner(y + part) if p.evaluate(y + part)[0].numel() else 1}",
                f"sum({y}.chunk(2, -1))",
                f"torch.cat([{', '.join(pieces)}], {axis})",
                f"torch.cat([{', '.join(pieces)}], {axis})",
                f"F.pad({y}, (0, {p.pick(1, 8, 40)}))",
                f"{y} + {y}.roll({start}, -1)",
                reduction(p, y, tuple(range(p.pick(0, last[0] // 2), p[y].ndim)), False),
            )
        )


def scan(p, x):
    axis = axis_of(p, x)
    total = f"{p.summable(x, (axis,))}.cumsum({axis})"
    backwards = f"{p.summable(x, (axis,))}.flip({axis}).cumsum({axis}).flip({axis})"
    if p.exact:
        p.add(p.pick(total, total, backwards, f"{x}.{p.pick('cummax', 'cummin')}({axis})[{p.pick(0, 1)}]"))
    else:
        p.add(p.pick(f"{p.pick(total, backwards)} / {x}.size({axis}) ** 0.5", f"{x}.logcumsumexp({axis})"))


def update(p, x):
    """Mostly of an argument, with what came of it."""
    arguments = [name for name in p.parameters if name in p.names]
    fitting = [name for name in arguments if p[name].shape == p[x].shape]
    target = p.pick(*fitting) if fitting and p.chance(0.8) else p.pick(*arguments, p.recent())
    if not p[target].ndim:
        return
    part = p.pick("", "", subscript(p, target), ".transpose(0, -1)")
    if not p.evaluate(target + part)[0].numel():
        return
    if p.chance(0.4):  # Whatever was made last, if it can be brought to this shape.
        fitted = f"{x}.reshape({target}.shape)" if p[x].numel() == p[target].numel() else f"{x}.amax()"
        x, part, fitting = fitted, "", [target]
    source = x if not part and target in fitting and target != x else p.partner(target + part)
    if p.chance(0.2):
        source = p.pick(
            f"{target}{part}.flip(-1)", f"{target}{part}.roll(1, 0)", f"{target}{part}.amax(-1, True)"
        )
    # Eager leaves undefined what becomes of a source that overlaps its target, and of a float too large for an integer.
    source = (
        f"{source}.clone()"
        if p[target].is_floating_point()
        else f"{source}.long().to({target}.dtype, copy=True)"
    )
    method = p.pick(
        f"copy_({source})", f"add_({source})", f"sub_({source})", f"masked_fill_({source} > 2, 1)", "neg_()"
    )
    p.update(f"{target}{part}.{method}", target)


def update_part(p, x):
    """Of an argument, through up to two views, by indices or a slice. It may read the argument, and is then read."""
    target = p.pick(*(name for name in p.parameters if name in p.names))
    if not p[target].ndim:
        return
    view = target + p.pick("", "", "[0]", "[1:]", ".transpose(0, -1)", ".unsqueeze(0)", subscript(p, target))
    view += p.pick("", "", "", "[..., ::2]", ".view(-1)", ".transpose(0, -1)")
    try:
        parts = p.evaluate(view)
    except (RuntimeError, IndexError):
        return
    if not all(part.numel() and part.ndim for part in parts):
        return
    axis = p.pick(*range(parts[0].ndim))
    whole = p.pick(p.partner(view, broadcasts=False), f"{view}.flip(-1)", f"({view} + {x}.amax())")
    source = f"{whole}.long().clamp(-9, 9).to({target}.dtype)"
    distinct, before = (
        f"torch.arange(0, {view}.size({axis}), 2, device={target}.device).flip(0)",
        ":, " * axis,
    )
    anywhere = f"({whole}.long() % {view}.size({axis}))"
    few = f"({whole}.long().flatten()[:1].repeat(2) % {view}.size({axis}))"
    statement = p.pick(
        f"{view}.index_copy_({axis}, {distinct}, {source}[{before}::2])",
        f"{view}[{before}{distinct} - 1] = {source}[{before}::2]",
        f"{view}[{before}::2] = {source}[{before}::2]",
        f"{view}[{before}-1] += 1",
        f"{view}.index_fill_({axis}, {few}, 3)",
        f"{view}.index_add_({axis}, {few}, {source}.index_select({axis}, {few}))",
        f"{view}.scatter_({axis}, {anywhere}, 5)",
        f"{view}.scatter_add_({axis}, {anywhere}[{before}:2], {source})",
    )
    p.update(statement, target)
    p.add(p.pick(f"{target} + 1", f"{view} * 2", f"{target}.clone()"))


def keep_statistic(p, x):
    """A small argument takes in a reduction, as a running mean does. Its old or new contents may be used too."""
    axes = axes_of(p, x)
    if not (result := p.add(reduction(p, x, axes, True))):
        return
    running = p.argument([list(value.shape) for value in p.evaluate(result)])
    uses_old = p.chance(0.4) and p.add(f"{x} - {running} + {result}")
    p.update(f"{running}.add_({result}.long().to({running}.dtype))", running)
    if not uses_old and p.chance(0.5):
        p.add(f"{x} + {running}")


# Arithmetic that rounds


def normalise(p, x):
    axes = axes_of(p, x)
    p.add(
        p.pick(
            f"{x}.softmax({axes[-1]}) + {x}",
            f"{x}.log_softmax({axes[-1]})",
            f"{x} * ({x}.square().mean({axes}, keepdim=True) + 1).rsqrt() * {p.partner(x)}",
            f"F.layer_norm({x}, {x}.shape[-1:], *[{p.partner(f'{x}.flatten()[:{x}.size(-1)]', False)}] * 2, 0.5)",
            f"F.group_norm({x}, {math.gcd(p[x].shape[:2][-1], p.pick(1, 2, 4, 8))}, eps=0.5)",
            f"F.batch_norm({x}, None, None, training=True, eps=0.5)",
        )
    )


MOVES = (permute, reshape, reshape, cut, rearrange, rearrange, pad, concatenate, assign, look_up)

# Each kind of program, with its steps. One that is listed twice is drawn twice as often.
KINDS = {
    "moves": (*MOVES, *MOVES, pool, look_up, scatter, convert, *[combine] * 6),
    "transposes": (permute, reshape, cut, rearrange, pad, concatenate, assign, convert, update, *[combine] * 5),
    "reductions": (*MOVES, convert, *[combine, reduce, reduce_and_spread] * 4, *[reduce_both_ways] * 2),
    "long": (cut, rearrange, pad, convert, reduce, scan, scan, update, keep_statistic, *[combine, reduce_and_spread] * 3),
    "rows": (cut, convert, reduce_pairs, concatenate, combine, update, *[reduce_both_ways] * 2, *[reshape_normalised_rows] * 7),
    "blocks": (permute, cut, pad, convert, combine, update, reduce, scan, *[rearrange, spread_and_rearrange] * 4),
    "scans": (*MOVES, convert, reduce, scatter, *[combine, scan] * 4),
    "updates": (*MOVES, scan, reduce, call_library, *[combine, reduce_and_spread, reduce_both_ways, keep_statistic, update] * 3),
    "parts": (permute, reshape, cut, look_up, reduce, call_library, combine, combine, update, *[update_part] * 7),
    "overlaps": (*MOVES, scan, reduce, reduce_and_spread, *[combine, update] * 5),
    "gradients": (*MOVES, pool, scan, scatter, reduce, reduce_pairs, reduce_and_spread, *[combine, normalise] * 4),
}  # fmt: skip
