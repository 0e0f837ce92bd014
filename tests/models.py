"Small language models and other learners for the tests of memory"
import dataclasses

import torch.nn.functional as F
from fastai.basics import CrossEntropyLossFlat, DataLoader
from helpers import *

from fastamp.budget.planner import Plan
from fastamp.precision import MixedPrecision

WORDS = 2048


class Mixer(nn.Module):
    "A residual block that mixes each item's tokens"
    def __init__(self, width=32, p=0.):
        super().__init__()
        self.norm, self.up, self.down, self.drop = nn.LayerNorm(width), nn.Linear(width, 4*width), nn.Linear(4*width, width), nn.Dropout(p)
    def forward(self, x): return x + self.drop(self.down(F.gelu(self.up(self.norm(x + x.roll(1, 1))))))


class LM(nn.Module):
    def __init__(self, head=lambda m, h: m.head(h), p=0., depth=4):
        super().__init__()
        self.words, self.blocks, self.head = nn.Embedding(WORDS, 32), nn.ModuleList(Mixer(p=p) for _ in range(depth)), nn.Linear(32, WORDS)
        self.words.weight.data *= .2
        self.finish = head
    def forward(self, x):
        h = self.words(x)
        for block in self.blocks: h = block(h)
        return self.finish(self, h)


def tokens(bs, length):
    "Each item has its own share of targets that are ignored, and the second has no others"
    x = torch.randint(WORDS, (bs, length))
    y = x.roll(1, 1).masked_fill(torch.rand(bs, length) < torch.linspace(0, .9, bs)[:, None], -100)
    y[1] = -100
    return x, y


def on_batches(model, batches, loss, device='cpu', valid=None, **kwargs):
    dls = DataLoaders(batches, valid or batches[:1])
    dls._device = torch.device(device)
    learn = quiet(Learner(dls, model, loss, **dict(lr=1e-3, path='.') | kwargs))
    set_seed(1)
    return learn


def loader(batch): return DataLoader([batch], None, num_workers=0, device=batch[0].device)


def language(model=LM, lengths=(32,)*3, bs=8, loss=None, **kwargs):
    set_seed(0)
    return on_batches(model(), [tokens(bs, n) for n in lengths], loss or CrossEntropyLossFlat(), **kwargs)


class Planned(MixedPrecision):
    "Runs under the plan that it is given"
    name = 'mixed_precision'
    def __init__(self, mode='bf16', parts=(), blocks=0, pieces=1, **options):
        super().__init__(mode, **options)
        self.given = Plan(frozenset(parts), blocks, pieces)
    def _options(self): return dataclasses.replace(super()._options(), plan=self.given)


def first_gradients(learn, *cbs):
    "The loss of the first step and its gradients, as one vector"
    found = []
    def note(learn): found.append((learn.loss.item(), torch.cat([p.grad.flatten().float().cpu() for p in learn.model.parameters() if p.grad is not None])))
    set_seed(1)
    learn.fit(1, cbs=[*cbs, at('before_step', note, order=20)])
    return found[0]


def assert_same_step(ours, theirs, tolerance=.015):
    assert abs(ours[0] - theirs[0]) < 2e-3*abs(theirs[0])
    assert (ours[1] - theirs[1]).norm() < tolerance*theirs[1].norm()


def losses(learn): return torch.stack([*learn.recorder.losses])
