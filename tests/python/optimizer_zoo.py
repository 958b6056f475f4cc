"""Small optimizers, each with one trait of a published one that makes it hard to shard."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import random
import types

import torch
import torch.distributed as dist
from reference import rank
from torch import nn, optim


class Custom(abc.ABC, optim.Optimizer):
    """Momentum, along whatever `directions` makes of the gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "count": 0})

    @property
    def group(self):
        return self.param_groups[0]

    @abc.abstractmethod
    def directions(self, parameters): ...

    @torch.no_grad()
    def step(self, closure=None):
        self.loss = closure() if closure else None
        self.group["count"] += 1
        parameters = [p for p in self.group["params"] if p.grad is not None]
        for p, direction in zip(parameters, self.directions(parameters), strict=True):
            if "mean" not in self.state[p]:
                self.state[p]["mean"] = torch.zeros(p.shape, device=p.device)
            p.sub_(self.state[p]["mean"].lerp_(direction, 0.5), alpha=self.group["lr"])


class Elementwise(Custom):
    def directions(self, parameters):
        gradients = [p.grad for p in parameters]
        sizes = torch._foreach_abs(gradients)
        torch._foreach_add_(sizes, 0.1)
        return torch._foreach_div(gradients, sizes)


class SelfTuning(Custom):
    """As Prodigy: a rate in its group grows with a sum of numbers that leave through item()."""

    def directions(self, parameters):
        total = sum(p.grad.abs().sum().item() for p in parameters)
        self.group["rate"] = self.group.get("rate", 0.1) + 1 / total
        return [p.grad * self.group["rate"] for p in parameters]


class Counting(Custom):
    def directions(self, parameters):
        share = 100 / sum(p.numel() for p in parameters)
        return [p.grad * share * place for place, p in enumerate(parameters, 1)]


class LateCoupling(Custom):
    """Only after the steps that `prepare` tries, it pairs parameters and reads raw memory."""

    def directions(self, parameters):
        if self.group["count"] < 5:
            return [p.grad for p in parameters]
        total = torch.zeros(2)
        for p in parameters:
            total += p.grad.flatten()[:2].square()
        pairs = zip(parameters, parameters[1:] + parameters[:1], strict=True)
        return [p.grad + total.sum() * float(self.state[q]["mean"].numpy().max()) for p, q in pairs]


class Paired(Custom):
    """As LoRA-RITE: a matrix is preconditioned by another parameter."""

    def directions(self, parameters):
        first = parameters[0].flatten()[:2]
        return [p.grad * (1 + (first * p.grad.flatten()[:2]).sum()) for p in parameters]


class Factorizing(Custom):
    """As Shampoo, it catches a factorization's failure."""

    def directions(self, parameters):
        for p in parameters:
            try:
                yield p.grad * torch.linalg.cholesky(p.grad.sum().view(1, 1)).sum()
            except torch.linalg.LinAlgError:
                self.group["failures"] = self.group.get("failures", 0) + 1
                yield p.grad / self.group["failures"]


class Noisy(Custom):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.own = random.Random(torch.initial_seed())

    def directions(self, parameters):
        scale = random.random() + self.own.random()
        return [p.grad + 0.1 * scale * torch.randn_like(p) for p in parameters]


class KeepsViews(Custom):
    def directions(self, parameters):
        for p in parameters:
            self.state[p].setdefault("flat", p.data.view(-1)).mul_(0.9)
        return [p.grad for p in parameters]


class ZeroesGradients(Elementwise):
    def step(self, closure=None):
        super().step(closure)
        for p in self.group["params"]:
            p.grad.data.zero_()


class Halving(Custom):
    def directions(self, parameters):
        return [p.grad.data.mul_(0.5) for p in parameters]

    def decay(self):
        for p in self.group["params"]:
            p.data.mul_(0.99 if p.grad is not None else 0.98)

    def decay_both(self):
        for p in self.group["params"]:
            p.grad.mul_(0.5)
            p.data.mul_(0.99)


class KeepsGradients(Custom):
    def directions(self, parameters):
        for p in parameters:
            yield p.grad + self.state[p].get("last", 0)
            self.state[p]["last"] = p.grad


class Told(Custom):
    """As K-FAC, it steps by what the program has put on it."""

    scale = 1.0

    def directions(self, parameters):
        self.differs_harmlessly = rank()
        return [p.grad * self.scale for p in parameters]

    def shrink(self, factor):
        for p in self.group["params"]:
            p.data.mul_(factor)


class Side(enum.Enum):
    LEFT = enum.auto()
    RIGHT = enum.auto()


@dataclasses.dataclass(slots=True)
class Basis:
    vectors: torch.Tensor | None = None
    projector: object = None


class Projector:
    """As GaLore's: an object in the state, with a slice of a factorization in it."""

    def __init__(self, parameter):
        self.parameter, self.shape, self.side = parameter, parameter.shape, Side.RIGHT
        self.basis = Basis(projector=self)

    def project(self, count):
        gradient = self.parameter.grad.view(self.shape.numel() // self.shape[-1], -1)
        if count % 4 == 1 and self.basis.projector.side is Side.RIGHT:
            self.basis.vectors = torch.linalg.svd(gradient, full_matrices=False).Vh[:2]
        return (gradient @ self.basis.vectors.T @ self.basis.vectors).view(self.shape)


class Projecting(Custom):
    def directions(self, parameters):
        for p in parameters:
            if "projector" not in self.state[p]:
                self.state[p]["projector"] = Projector(p)
            yield self.state[p]["projector"].project(self.group["count"])


class Noting(Custom):
    """Its objects hold no tensors of their own, so it is traced."""

    def directions(self, parameters):
        for p in parameters:
            note = self.state[p].setdefault("note", types.SimpleNamespace(parameter=p, rate=1.0))
            note.rate *= 0.9
            yield note.parameter.grad * note.rate


class Shifting(Custom):
    """As AdaShift, it has a queue of gradients."""

    def directions(self, parameters):
        for p in parameters:
            queue = self.state[p].setdefault("queue", collections.deque(maxlen=2))
            queue.append(p.grad.clone())
            yield queue[0]


class Lookahead(optim.Optimizer):
    """Wraps another, keeps state on itself, and has a state_dict of its own."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters, 0.01, eps=1e-3)
        self.slow = {p: p.detach().clone().float() for p in self.param_groups[0]["params"]}
        self.count, self.defaults = 0, {}

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for p, slow in self.slow.items() if self.count % 2 == 0 else ():
            p.copy_(slow.lerp_(p, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.slow, self.count = dict(state["slow"]), state["count"]


class Swapping(Elementwise):
    """As schedule-free optimizers and Lookahead have other weights for evaluation."""

    def get_count(self):
        return self.group["count"]

    def eval(self):
        for p in self.group["params"]:
            self.state[p]["backup"] = p.detach().clone()
            p.data.add_(self.state[p]["mean"].double().float(), alpha=1e-4)

    def train(self):
        for p in self.group["params"]:
            if "backup" in self.state[p]:
                p.data = self.state[p].pop("backup")

    @contextlib.contextmanager
    def evaluating(self):
        self.eval()
        yield
        self.train()


class WholeSwapping(Swapping):
    def state_dict(self):
        return super().state_dict()


class SharpnessAware(Elementwise):
    @torch.no_grad()
    def first_step(self):
        norm = torch.stack([p.grad.norm() for p in self.group["params"]]).norm()
        for p in self.group["params"]:
            p.add_(self.state[p].setdefault("climb", p.grad * 0.1 / norm))
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in self.group["params"]:
            p.sub_(self.state[p].pop("climb"))
        self.step()

    def halve_gradients(self):
        for p in self.group["params"]:
            p.grad.mul_(0.5)


class ChecksWhatItLoads(Elementwise):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        assert all(self.state[p]["mean"].any() for p in self.group["params"])


class CallsClosureTwice(Elementwise):
    def step(self, closure=None):
        super().step(closure)
        super().step(closure)


class CallsClosureLate(Elementwise):
    def step(self, closure=None):
        self.group["params"][0].data.mul_(2)
        super().step(closure)


class Communicating(Elementwise):
    def directions(self, parameters):
        dist.all_reduce(parameters[0].grad.view(31, 9))


def with_wrapped_step(model, scheduled):
    optimizer = optim.SGD(model.parameters(), 0.1)
    if scheduled:
        optim.lr_scheduler.StepLR(optimizer, 9)
    inner = optimizer.step

    @functools.wraps(inner)
    def step():
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        inner()
        model[0].weight.data.clamp_(-0.1, 0.1)

    optimizer.step = step
    return optimizer


def using_other_objects(model, form):
    """An SGD whose step changes an object of the program's, reached as `form` says."""
    rates, count = (0.1 / (1 + step) for step in range(99)), 0

    class Clamping(optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            super().step(closure)
            model[0].weight.mul_(0.9)

    class Drawing(optim.SGD):
        def step(self, closure=None):
            self.param_groups[0]["lr"] = self.rate()
            super().step(closure)

    class Generating(Drawing):
        def rate(self):
            return next(rates)

    class Decaying(Drawing):
        def rate(self):
            nonlocal count
            count += 1
            return 0.1 / count

    class Sharing(Drawing):
        rate = functools.partial(next, rates)

    class Looking(Drawing):
        rate = property(lambda _: rates.__next__)

    class Tallying(Drawing):
        steps = 0

        def rate(self):
            type(self).steps += 1
            return 0.1 / self.steps

    kinds = {"model": Clamping, "generator": Generating, "counter": Decaying}
    kinds |= {"attribute": Sharing, "property": Looking, "class counter": Tallying}
    optimizer = kinds.get(form, Drawing)(model.parameters(), 0.1)
    if form == "function":
        optimizer.rate = lambda: next(rates)
    return optimizer
