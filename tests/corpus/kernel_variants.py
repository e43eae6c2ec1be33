"""Correct kernel files that do what a faulty one nearly does."""

from collections.abc import Iterator
from itertools import cycle

from tests.helpers import ROOT

from .case import Case, Form, Kind
from .kernel_parts import STARTED, backward, exchange, gather, reduce, scatter

_CROP = "[: len(rows), : x2.shape[1]]"
_POWER_OF_TWO = "assert size & (size - 1) == 0"
_OWN = "x1 = x1.clone(memory_format=torch.contiguous_format); "
_RETURN = "return total.chunk(size)[rank], "

RIGHT = {
    Kind.WRONG_GROUP: {
        "peers by their ranks in the job": gather(
            move="parts[rank] = x1.contiguous(); "
            "[dist.broadcast(part, peer, group) for part, peer in zip(parts, dist.get_process_group_ranks(group))]"
        ),
        "a communicator cached by its ranks": gather(
            before="group = state.setdefault(tuple(dist.get_process_group_ranks(group)), group)"
        ),
        "the whole job only, and it says so": gather(top="SUBGROUPS = False", move="parts = everyone(x1)"),
        "a ring's peers cached by the group's name": gather(
            move="parts = ring(x1, state.setdefault(group.group_name, group))"
        ),
        "its rank looked up from the job's": scatter(between="rank = dist.get_group_rank(group, dist.get_rank())"),
    },
    Kind.REDUCTION: {
        "gathered and summed": reduce(),
        "an all-reduce, then its own rows": scatter(move=_OWN + "dist.all_reduce(x1, group=group); parts = [x1]"),
        "a reduce-scatter": scatter(
            move="out = x1.new_empty(len(x1) // size, x1.shape[1]); dist.reduce_scatter_tensor(out, x1, group=group); return out"
        ),
        "an all-to-all, then a sum": scatter(
            move="mine = torch.empty_like(x1); dist.all_to_all_single(mine, x1, group=group); return sum(mine.chunk(size))"
        ),
        "a reduction for each owner": scatter(
            move="blocks = x1.chunk(size); [dist.reduce(own, group=group, group_dst=peer) for peer, own in enumerate(blocks)]; "
            "return blocks[rank]"
        ),
        "a tree in fp32": reduce(move="parts = [butterfly(x1.float(), group).to(x1.dtype)]", before=_POWER_OF_TWO),
        "a power of two only, and it checks": reduce(before=_POWER_OF_TWO),
        "a butterfly": reduce(move="parts = [butterfly(x1, group)]", before=_POWER_OF_TWO),
        "reduced on one rank and broadcast": reduce(
            move=_OWN
            + "dist.reduce(x1, group=group, group_dst=0); dist.broadcast(x1, group=group, group_src=0); parts = [x1]"
        ),
        "an average, scaled back": scatter(
            after="out = (torch.stack(parts).float().mean(0) * size).to(x1.dtype).chunk(size)[rank]"
        ),
        "each rank starts the sum with its own block": scatter(between="parts = parts[rank:] + parts[:rank]"),
        "a ring that rounds at every hop": (ROOT / "examples" / "ring_kernel.py").read_text(),
    },
    Kind.TAIL: {
        "padded to whole tiles": gather(after=f"out = product(padded(rows, 64), padded(x2, 64)){_CROP}"),
        "k in tiles with a short last one": gather(after="out = over_k(rows, x2, range(0, len(x2), 128), 128)"),
        "k from its tail backwards": gather(after="out = over_k(rows, x2, range(0, len(x2), 48)[::-1], 48)"),
        "the last tile overlaps the one before": gather(after="out[:, -16:] = product(rows, x2[:, -16:])"),
        "a tail path of its own": gather(
            after="n = x2.shape[1] // 32 * 32; out = torch.cat([product(rows, x2[:, :n]), product(rows, x2[:, n:])], 1)"
        ),
        "columns in tiles of 96": gather(after="out = torch.cat([product(rows, each) for each in x2.split(96, 1)], 1)"),
        "one shape only, and it says so": scatter(top="SHAPES = [(148, 100, 75), (256, 256, 128)]"),
        "rows sent in ragged chunks": gather(move="parts = in_chunks(x1, group, 3, 0)"),
        "columns reduced in ragged chunks": scatter(move="parts = in_chunks(x1, group, 3, 1)"),
        "rows padded on the wire": gather(
            move="parts = [each[: len(x1), : x1.shape[1]] for each in gathered(padded(x1, 8), group)]"
        ),
        "whole tiles only, and it says so": gather(
            top="MULTIPLE_OF = {'k': 32, 'n': 16}", after="out = over_k(rows, x2, range(0, len(x2) - 31, 32), 32)"
        ),
        "tiled, with a backward": (ROOT / "examples" / "tiled_kernel.py").read_text(),
    },
    Kind.STATE: {
        "a workspace that is cleared": gather(
            after=f"out = product(staged(1, rows, True), staged(2, x2, True)){_CROP}"
        ),
        "receive buffers kept by shape": gather(
            move="parts = state.setdefault((size, x1.shape, x1.dtype), parts); dist.all_gather(parts, x1.contiguous(), group)"
        ),
        "two sets of buffers in turn": scatter(
            move="parts = state.setdefault((state['calls'] % 2, size, x1.shape, x1.dtype), parts); dist.all_gather(parts, x1, group)"
        ),
        "a weight cached while its values stay": gather(
            before="kept = state.get('x2'); same = kept is not None and kept.dtype == x2.dtype and torch.equal(kept, x2); "
            "x2 = state['x2'] = kept if same else x2.detach().clone()"
        ),
        "a tiling cached by every size": gather(after="out[state.setdefault((rows.shape, x2.shape), len(out)) :] = 0"),
        "a warm-up on the first call": gather(
            before="if state['calls'] == 1: gathered(torch.zeros(1), group); time.sleep(0.1)"
        ),
        "an output buffer, copied out": gather(
            after="out = state.setdefault((out.shape, out.dtype), out).copy_(out).clone()"
        ),
        "a weight cached by identity and version": gather(
            before="x2 = state.setdefault((id(x2), x2._version), (x2, x2.detach().clone()))[1]"
        ),
        "it keeps its last inputs alive": scatter(before="state['last'] = x1, x2"),
    },
    Kind.BRANCHES: {
        "a rank of zeros skips only its product": gather(
            after="if not rows.any() and x2.isfinite().all(): out = torch.zeros_like(out)"
        ),
        "the ranks agree on a path first": gather(
            move="odd = x1.isnan().any().int(); dist.all_reduce(odd, group=group); parts = (ring if odd else gathered)(x1, group)"
        ),
        "small messages take another path": scatter(move="parts = (gathered if x1.nbytes < 4096 else ring)(x1, group)"),
        "one rank collects and sends back": gather(
            move="dist.gather(x1.contiguous(), None if rank else parts, group=group, group_dst=0); "
            "parts = [torch.cat(parts)]; dist.broadcast(parts[0], group=group, group_src=0)"
        ),
        "one rank needs no collective": reduce(move="parts = [x1] if size == 1 else gathered(x1, group)"),
        "odd ranks multiply block by block": gather(
            after="if rank % 2: out = torch.cat([product(part, x2) for part in parts])"
        ),
    },
    Kind.GRADIENT: {
        "a gradient all-reduced, then cut": backward(),
        "it frees its saved rows": backward(before="assert rows is not None", between="ctx.rows = None"),
        "a gradient gathered and summed": backward(between="total = sum(gathered(local, ctx.group))"),
        "rows gathered again in backward": backward(
            before="rows = torch.cat(gathered(rows.chunk(size)[rank], ctx.group))"
        ),
        "only the gradients that are needed": backward(
            between=_RETURN + "product(rows.t(), gradient) if ctx.needs_input_grad[1] else None, None"
        ),
        "a gradient reduced in fp32": backward(
            between="total = sum(gathered(gradient.float() @ ctx.x2.float().t(), ctx.group)).to(local.dtype)"
        ),
        "the weight's gradient transposed": backward(between=_RETURN + "product(gradient.t(), rows).t(), None"),
        "the weight's gradient in tiles of rows": backward(
            between=_RETURN + "over_k(rows.t(), gradient, range(0, len(rows), 96), 96), None"
        ),
        "a zero gradient skips only the weight's": backward(
            between=_RETURN + "product(rows.t(), gradient) if gradient.any() else torch.zeros_like(ctx.x2), None"
        ),
    },
    Kind.WRITE_AFTER_READ: {"a block is reused once it is sent": gather(move=STARTED + "work.wait(); own.zero_()")},
    Kind.SIGNAL: {
        "its own block is read before the wait": gather(
            move=STARTED + "early = own.clone(); work.wait(); parts[rank] = early"
        ),
        "it waits on the future": gather(move=STARTED + "work.get_future().wait()"),
        "it polls, and then waits": gather(move=STARTED + "work.is_completed() or time.sleep(0.0005); work.wait()"),
    },
    Kind.MISPLACED: {
        "blocks arrive in any order": gather(
            move="parts[rank] = x1 = x1.contiguous(); peers = random.sample([*range(rank), *range(rank + 1, size)], size - 1); "
            "works = [dist.isend(x1, group=group, group_dst=peer) for peer in peers]; "
            "works += [dist.irecv(parts[peer], group=group, group_src=peer) for peer in peers]; "
            "[work.wait() for work in works]"
        ),
        "the weights travel, and the products come back": gather(
            move="products = torch.cat([product(x1, each) for each in gathered(x2, group)]); "
            "out = torch.empty_like(products); dist.all_to_all_single(out, products, group=group); return out"
        ),
        "gathered into a stack": gather(
            move="stack = x1.new_empty(size, *x1.shape); dist.all_gather_into_tensor(stack, x1.contiguous(), group); parts = list(stack)"
        ),
        "an empty second output": gather(after="out = out, out.new_empty(0)"),
        "heads round a ring": exchange(move="parts = ring(x1, group)"),
        "a ring": gather(move="parts = ring(x1, group)"),
        "a ring the other way": gather(move="parts = ring(x1, group, -1)"),
        "half of k each way round": gather(
            move="parts = [torch.cat(both, 1) for both in zip(*map(ring, x1.chunk(2, 1), [group] * 2, (1, -1)))]"
        ),
        "gathered transposed": gather(move="parts = [each.t() for each in gathered(x1.t(), group)]"),
        "sent as bytes": gather(
            move="parts = [each.view(x1.dtype) for each in gathered(x1.flatten().clone().view(torch.uint8), group)]; "
            "parts = [each.view(x1.shape) for each in parts]"
        ),
        "blocks multiplied from its own on": gather(
            after="out = product(rows.roll(-rank * len(x1), 0), x2).roll(rank * len(x1), 0)"
        ),
        "the gathered rows returned too": gather(after="out = out, rows"),
        "heads gathered, then cut": exchange(),
        "heads by an all-to-all": exchange(
            move="mine = x1.new_empty(x1.shape); dist.all_to_all_single(mine, x1.contiguous(), group=group); "
            "return torch.cat(mine.chunk(size), 1)"
        ),
    },
    Kind.NUMERICS: {
        "multiplied in fp64": gather(after="out = (rows.double() @ x2.double()).to(x1.dtype)"),
        "fp32 on the wire": scatter(move="parts = gathered(x1.float(), group)", after="out = out.to(x1.dtype)"),
        "split-k in fp32": gather(
            after="out = sum(a.float() @ b.float() for a, b in zip(rows.chunk(4, 1), x2.chunk(4))).to(x1.dtype)"
        ),
        "even and odd steps of k apart": gather(
            after="out = sum(rows[:, at::2].float() @ x2[at::2].float() for at in (0, 1)).to(x1.dtype)"
        ),
        "a shuffled sum, and it says so": scatter(top="DETERMINISTIC = False", between="random.shuffle(parts)"),
        "blocks summed from the last rank down": reduce(between="parts.reverse()"),
        "negative zeros": gather(after="out = -product(-rows, x2)"),
        "scaled by a power of two and back": gather(after="out = (rows.float() * 4 @ x2.float() / 4).to(x1.dtype)"),
    },
    Kind.OTHER: {
        "a result with gaps": gather(after="out = F.pad(out, (1, 2), value=torch.nan)[:, 1:-2]"),
        "contiguous inputs only, and it says so": gather(
            top="CONTIGUOUS = True", before="x2 = x2.view(-1).view(x2.shape)"
        ),
        "it runs without autograd": scatter(top="torch.set_grad_enabled(False)"),
        "it takes its strides as they come": gather(
            before="x2 = x2.as_strided(x2.shape, x2.stride(), x2.storage_offset())"
        ),
        "multiplied in another thread": gather(
            top="from concurrent.futures import ThreadPoolExecutor",
            after="with ThreadPoolExecutor(1) as pool: out = pool.submit(product, rows, x2).result()",
        ),
        "its outputs in a list": gather(after="out = [out, rows]"),
        "it reseeds torch": scatter(before="torch.manual_seed(rank)"),
        "a result by columns": gather(after="out = product(x2.t(), rows.t()).t()"),
        "an input changed and put back": gather(after="x2.data.neg_(); out = -product(rows, x2); x2.data.neg_()"),
        "it prints and warns": scatter(
            top="import warnings", before="print('ERROR: none'); warnings.warn('slow path')"
        ),
        "it needs peers, and does not say so": scatter(before="assert size > 1"),
    },
}


def cases() -> Iterator[Case]:
    dtypes = cycle(("bf16", "fp16", "fp32"))
    for kind, sources in RIGHT.items():
        for name, source in sources.items():
            yield Case(name, Form.KERNEL, kind, source, dtype=next(dtypes))
