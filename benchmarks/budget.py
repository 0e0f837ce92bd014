"Peak memory and work of `max_memory=` beside fastai, optimi and a set-up made by hand. The method is in nbs/guide/benchmarks.qmd."
import argparse, contextlib, gc, io, os, warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

os.environ['USE_HUB_KERNELS'] = '0'  # On CUDA, Transformers would download kernels.

import fastai.callback.fp16 as theirs
import timm
import torch
import torch.nn.functional as F
import transformers
from fastai.basics import default_device, nn
from fastai.callback.all import Callback
from lean import PEERS, STAND_IN, beside
from sides import Fastai
from torch.utils.checkpoint import checkpoint

from fastamp.utils.display import Table
from fastamp.utils.hardware import describe

MiB = 2**20
BASE, BY_HAND, OURS = 'fastamp bf16', 'lean and checkpoints by hand', 'max_memory'


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base, self.down, self.up = base, nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)
    def forward(self, x): return self.base(x) + self.up(self.down(x))


class DistilGPT2(nn.Module):
    "With random weights. It returns its loss, which `by_hand` it takes in chunks, after blocks that are checkpointed."
    def __init__(self, lora, by_hand):
        super().__init__()
        self.gpt, self.by_hand = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False)), by_hand
        if lora:
            self.gpt.requires_grad_(False)
            for block in self.gpt.transformer.h: block.attn.c_attn = LoRA(block.attn.c_attn)
        if by_hand: self.gpt.gradient_checkpointing_enable(dict(use_reentrant=False))

    def forward(self, x):
        targets = x.roll(-1, 1).flatten()
        if not self.by_hand: return F.cross_entropy(self.gpt(x).logits.flatten(0, 1), targets)
        def summed(hidden, y): return F.cross_entropy(self.gpt.lm_head(hidden), y, reduction='sum')
        hidden = self.gpt.transformer(x).last_hidden_state.flatten(0, 1)
        return sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in zip(hidden.split(128), targets.split(128)))/len(targets)


def resnet(by_hand):
    model = timm.create_model('resnet50', num_classes=10)
    model.set_grad_checkpointing(by_hand)
    return model

def tokens(): return torch.randint(50257, (4, 256))

class Load(NamedTuple):
    model: object
    batch: object
    budget: int

LOADS = {'distilgpt2': Load(partial(DistilGPT2, False), tokens, 800*MiB), 'distilgpt2, LoRA': Load(partial(DistilGPT2, True), tokens, 345*MiB),
         'ResNet-50': Load(resnet, lambda: torch.randn(32, 3, 128, 128), 345*MiB)}


def sides(load):
    fastai_bf16 = {'fastai bf16': lambda o: o.add_cb(theirs.MixedPrecision('bf16'))} if default_device().type == 'cuda' else {}
    return {**fastai_bf16, BASE: lambda o: o.to_bf16(check=False), 'optimi, Kahan sums': PEERS['optimi, Kahan sums'],
            BY_HAND: lambda o: o.to_bf16(lean=True, check=False), OURS: lambda o: o.to_bf16(max_memory=load.budget, check=False)}

def new_side(load, name, prepare):
    side = Fastai(load.model(name == BY_HAND), load.batch().to(default_device()), prepare)
    if isinstance(side.model, DistilGPT2): side.learn.loss_func = lambda loss, _: loss
    return side


def third_step(load, name, prepare):
    "Its peak, its launches and the bytes that they move, with the plan"
    gc.collect()
    side, costs = new_side(load, name, prepare), []
    def note(_):
        seen = STAND_IN.counts() if STAND_IN else {}
        costs.append((torch.cuda.max_memory_allocated(), *(sum(n for what, n in seen.items() if what.startswith(kind)) for kind in ('op', 'bytes'))))
        torch.cuda.reset_peak_memory_stats()
    meter = Callback(after_batch=note)
    meter.order = 1000
    side.learn.add_cb(meter)
    with contextlib.redirect_stdout(io.StringIO()): side.steps(3)
    return *costs[-1], side.learn.amp_report().plan


def memory():
    rows, plans = [], []
    for model, load in LOADS.items():
        costs = {name: third_step(load, name, prepare) for name, prepare in sides(load).items()}
        for name, cost in costs.items():
            rows.append([model, name, *(beside(n, base, unit) if base else '' for n, base, unit in zip(cost, costs[BASE], (MiB, 1, MiB)))])
        plans.append(f'{model}, within {load.budget//MiB} MiB: {costs[OURS][-1]}.')
    return Table(f'A step, and over {BASE}', ['model', '', 'peak MiB', 'launches', 'MiB moved'], rows, plans)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--out', type=Path, help='also write the table to this Markdown file')
    args, device = parser.parse_args(), default_device()
    if device.type != 'cuda': parser.error('it needs CUDA, or the stand-in, which `make bench-budget` uses')
    warnings.simplefilter('ignore')
    print(table := memory())
    versions = ', '.join(f'{p} {version(p)}' for p in ('torch', 'fastai', 'torch-optimi', 'transformers'))
    if args.out: args.out.write_text(f"{describe(device)} {versions}.\n\n{table.to_markdown()}")


if __name__ == '__main__': main()
