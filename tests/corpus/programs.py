"""torchrun scripts. Each is right, unless its arguments name a fault."""

#: Words on the command line switch its features and faults on. Half of the ranks are data-parallel with "dp".
BY_HAND = """
import sys, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
on = sys.argv.__contains__
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
DP = min(world, 2) if on("dp") else 1
TP = world // DP
grid = torch.arange(world).view(DP, TP)
tp, dp = (next(g for g in [dist.new_group(row.tolist()) for row in rows] if isinstance(g, dist.ProcessGroup)) for rows in (grid, grid.T))
dtype = torch.bfloat16 if on("bf16") else torch.float32
torch.manual_seed(rank if on("seeded by rank") else 0)

def total(x, group=tp):
    dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format), group=group)
    return x
def function(forward, backward):
    return type("F", (torch.autograd.Function,), dict(forward=staticmethod(lambda ctx, x: forward(x)), backward=staticmethod(lambda ctx, g: backward(g)))).apply
enter, leave = function(lambda x: x.view_as(x), total), function(total, lambda g: g)
def own(whole, dim):
    return whole.tensor_split(TP, dim)[tp.rank()]
def sharded(whole):
    parameter = nn.Parameter(whole.clone())
    parameter.is_sharded = True
    return parameter

class Column(nn.Module):
    def __init__(self, whole, packs=1):
        super().__init__()
        self.weight = sharded(torch.cat([own(each, 0) for each in whole.chunk(packs)]))
        self.bias = sharded(torch.zeros(len(self.weight)))
    def forward(self, x):
        return F.linear(x if on("input gradient not summed") and self.weight.shape[0] % 3 else enter(x), self.weight, self.bias)

class Row(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias = sharded(own(whole, 1)), nn.Parameter(torch.randn(len(whole)) / 4)
    def forward(self, x):
        if on("bias on every rank"):
            return leave(F.linear(x, self.weight, self.bias))
        part = F.linear(x, self.weight)
        if on("no all-reduce"):
            return part + self.bias / TP * (TP > 1 or 1)
        return (enter(leave(part)) if on("summed twice") else leave(part)) * (1 + 1e-4 * on("a little off") * (TP > 1)) + self.bias

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), Column(torch.randn(24, 8) / 3, 3), Row(torch.randn(8, 8) / 3)
        self.head_gain = nn.Parameter(torch.ones(2))
        self.up, self.down, self.drop = Column(torch.randn(14, 8) / 3), Row(torch.randn(8, 14) / 3), nn.Dropout(0.3 * on("dropout"))
    def forward(self, x):
        q, k, v = (each.unflatten(-1, (-1, 2)).transpose(1, 2) for each in self.qkv(self.norm(x.float().to(x.dtype))).chunk(3, -1))
        q = q * (self.head_gain if on("shared gain not summed") else enter(self.head_gain))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, None, self.drop.p, True).transpose(1, 2).flatten(2))
        return x + self.drop(self.down(F.gelu(self.up(x))))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(11, 8), Block()
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = sharded(own(F.pad(self.head.weight.detach(), (0, 0, 0, -11 % TP), value=0.5), 0))
    def forward(self, ids):
        x = self.embed(ids)
        x = checkpoint(self.block, x, use_reentrant=on("reentrant")) if on("checkpoint") else self.block(x)
        part = self.head(enter(x))
        return leave(F.pad(part, (tp.rank() * part.shape[-1], (TP - 1 - tp.rank()) * part.shape[-1])))[..., :11]

model = Model().to(dtype)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (2 if on("other rate") and rank else 1))
for step in range(3 + (on("more steps") and world > 1)):
    batch = torch.randint(11, (8, 6))
    batch = torch.randint(11, (4, 6)) if on("own data") and DP > 1 else batch[dp.rank()::DP]
    parts = batch.chunk(2 if on("accumulate") and world > 1 else 1)
    for part in parts:
        loss = F.cross_entropy(model(part[:, :-1]).flatten(0, 1).float(), part[:, 1:].flatten())
        (loss if on("accumulated without a mean") else loss / len(parts)).backward()
    if not (on("late") and step == 2):
        for each in model.parameters():
            each.grad = total(each.grad, dp) / (1 if on("sum for a mean") else DP)
    if on("hang") and rank == 1:
        dist.barrier(tp)
    squares = [sum(each.grad.square().sum() for each in model.parameters() if hasattr(each, "is_sharded") == kind) for kind in (True, False)]
    norm = ((squares[0] if on("norm of one shard") else total(squares[0])) + squares[1]).sqrt()
    for each in model.parameters():
        each.grad.mul_((0.1 / norm).clamp(max=1) if on("clip") else 1)
    optimizer.step()
    optimizer.zero_grad()
    if on("evaluate"):
        with torch.no_grad():
            model(torch.randint(11, (2, 3)))
dist.destroy_process_group()
"""

LIBRARIES = """
import sys, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
on = sys.argv.__contains__
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 5))
splits_data, optimizer = True, None
if on("ddp"):
    model = nn.parallel.DistributedDataParallel(model)
if on("zero"):
    from torch.distributed.optim import ZeroRedundancyOptimizer
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
if on("fsdp"):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    for part in (model[0], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (world,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model[0].reset_parameters()
if on("dtensor"):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    parallelize_module(model, init_device_mesh("cpu", (world,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    splits_data = False
if on("ours"):
    from hyper_parallel import Replicate, Shard, distribute_tensor, init_device_mesh
    mesh, splits_data = init_device_mesh("cpu", (world,)), False
    for layer in (model[0], model[2]):
        layer.weight, layer.bias = (nn.Parameter(distribute_tensor(each.detach(), mesh, [Replicate()])) for each in (layer.weight, layer.bias))
if on("loaded"):
    import io, numpy
    torch.save({name: torch.from_numpy(numpy.ones(each.shape, "float32") / 7) for name, each in model.state_dict().items()}, file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    model = nn.parallel.DistributedDataParallel(model)
flat = torch.cat([each.detach().flatten() for each in model.parameters()]).tensor_split(world)[rank].clone() if on("flat") and world > 1 else None
optimizer = optimizer or torch.optim.Adam(model.parameters() if flat is None else [flat])
scaler = torch.amp.GradScaler("cpu", enabled=on("scaler"))
for step in range(2):
    x = torch.randn(8, 6)
    x = distribute_tensor(x, mesh, [Shard(0)]) if on("ours") else x.chunk(world)[rank] if splits_data else x
    if on("asserts fp32"):
        assert x.dtype == torch.float32
    if on("inference"):
        with torch.no_grad():
            model(x)
        continue
    with torch.autocast("cpu", enabled=on("scaler")):
        loss = (model.module if on("past the wrapper") else model)(x).square().mean()
    scaler.scale(loss).backward()
    for each in model.parameters() if on("ours") else ():
        each.grad = each.grad.reduce_partial()
    for each in model.parameters() if on("by hand") else ():
        dist.all_reduce(gradient := each.grad.clone())
        each.data -= 0.1 * gradient / (1 if on("sum") else world)
    if on("no optimizer") or on("by hand"):
        continue
    if flat is not None:
        dist.all_reduce(gradient := torch.cat([each.grad.flatten() for each in model.parameters()]))
        flat.grad = gradient.tensor_split(world)[rank] / (1 if on("sum") else world)
    scaler.step(optimizer)
    scaler.update()
    if flat is not None:
        dist.all_gather_object(parts := [None] * world, flat)
        nn.utils.vector_to_parameters(torch.cat(parts), model.parameters())
    model.zero_grad()
"""

STAGES = """
import torch, torch.distributed as dist
model, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), torch.ones(2)
if dist.get_world_size() == 1:
    model(x)
elif dist.get_rank() == 0:
    dist.send(model[0](x).detach(), 1)
else:
    dist.recv(x, 0)
    model[1](x)
"""
