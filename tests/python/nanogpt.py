"""A script in nanoGPT's style, with all of DistributedDataParallel's habits."""

import contextlib
import math

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = Norm(width), Norm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class GPT(nn.Module):
    def __init__(self, width=16, layers=1, vocabulary=37):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(8, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens, targets):
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())

    def count_parameters(self):
        return sum(each.numel() for each in self.parameters())


def train(path, prepare, compiles, resumes=False):
    """`prepare(model, optimizer)` is the one line that differs. Rank 0 gives its log."""
    rank, first, log = dist.get_rank(), dist.get_rank() == 0, []
    torch.manual_seed(1337 + rank)
    model = GPT()
    scaler = torch.GradScaler("cpu", init_scale=256)
    groups = [
        {"params": [each for each in model.parameters() if each.dim() > 1], "weight_decay": 0.1},
        {"params": [each for each in model.parameters() if each.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-4, fused=True)
    if resumes:
        saved = torch.load(path)
        model.load_state_dict({k.removeprefix("_orig_mod."): v for k, v in saved["model"].items()})
        optimizer.load_state_dict(saved["optimizer"])
    model = DDP(torch.compile(model) if compiles else model)
    model, optimizer = prepare(model, optimizer)
    raw_model = model.module

    for step in range(4):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * math.cos(step / 4)
        for micro_step in range(3):
            model.require_backward_grad_sync = micro_step > 0
            with model.no_sync() if micro_step == 1 else contextlib.nullcontext():
                data = torch.randint(37, (2, 9))
                loss = model(data[:, :-1].contiguous(), data[:, 1:].contiguous()) / 3
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if first:
            log += [norm.item(), *(each.grad.norm().item() for each in model.parameters())]
        dist.all_reduce(loss := loss.detach())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        if first:
            log += [loss.item(), raw_model.count_parameters(), raw_model.head.weight.std().item()]
        if first and step == 2:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                log.append(model.eval()(data[:, :-1], data[:, 1:]).item())
            model.train()
            torch.save({"model": raw_model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    dist.barrier()
    return log, {name: each.clone() for name, each in raw_model.state_dict().items()}
