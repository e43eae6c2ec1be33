"""A torchrun script with its collectives written by hand. It is right, unless it is given --bias-on-every-rank.

hp-verify program examples/tensor_parallel_program.py --num-cards 4 --verbose
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(whole := part.clone())
        return whole

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class RowParallel(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = own_part(torch.randn(outputs, inputs), 1), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        if "--bias-on-every-rank" in sys.argv:
            return SumOverRanks.apply(F.linear(x, self.weight, self.bias))
        return SumOverRanks.apply(F.linear(x, self.weight)) + self.bias


def own_part(whole, dim):
    return nn.Parameter(whole.detach().tensor_split(dist.get_world_size(), dim)[dist.get_rank()].clone())


model = nn.Sequential()
model.up, model.gelu, model.down = nn.Linear(8, 30), nn.GELU(), RowParallel(30, 8)
model.up.weight, model.up.bias = own_part(model.up.weight, 0), own_part(model.up.bias, 0)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    F.mse_loss(model(torch.randn(4, 8)), torch.randn(4, 8)).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
