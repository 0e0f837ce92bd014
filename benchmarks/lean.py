"Memory, counts, step time and accuracy of `lean=` beside its peers. The method is in nbs/guide/benchmarks.qmd."
import argparse, gc, gzip, sys, warnings
from copy import deepcopy
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import fastai.callback.fp16 as theirs
import numpy as np
import optimi
import timm
import torch
import torch.nn.functional as F
from fastai.basics import DataLoaders, Learner, OptimWrapper, accuracy, default_device, nn, noop, set_seed
from fastai.callback.all import Callback, ProgressCallback
from sides import Fastai
from torchao.optim import AdamW8bit

from fastamp.utils.display import Table
from fastamp.utils.hardware import describe

ADAM = dict(betas=(.9, .99), eps=1e-5)  # fastai's
BASE = 'fastamp bf16'
STAND_IN = sys.modules.get('fakecuda')
ON_A_GPU = default_device().type == 'cuda' and not STAND_IN


def with_optimizer(learn, opt, **options):
    learn.opt_func = partial(OptimWrapper, opt=opt, **ADAM, **options)
    return learn.to_bf16(check=False)

def in_bf16(learn):
    for p in learn.model.parameters(): p.data = p.data.bfloat16()
    for m in learn.model.modules():
        if isinstance(m, nn.BatchNorm2d): m.float()
    return learn

class AO(AdamW8bit):
    "torchao keeps the rate in a tensor, which fastai replaces with a number"
    def step(self):
        for group in self.param_groups: group['lr'] = torch.as_tensor(group['lr'], dtype=torch.float32)
        with torch.compiler.set_stance('default' if ON_A_GPU else 'force_eager'): super().step()


PEERS = {'optimi, Kahan sums': lambda o: with_optimizer(in_bf16(o), optimi.AdamW, triton=ON_A_GPU), 'torchao 8-bit Adam': lambda o: with_optimizer(o, AO)}

@cache
def all_sides(check):
    def ours(**options): return lambda o: o.to_fp16(**dict(amp_mode='bf16', check=check) | options)
    fastai_bf16 = {'fastai bf16': lambda o: o.add_cb(theirs.MixedPrecision('bf16'))} if default_device().type == 'cuda' else {}
    return {'fastai fp32': noop, **fastai_bf16, BASE: ours(), 'lean weights and optimizer': ours(lean=['weights', 'optimizer']),
            'lean=True': ours(lean=True), 'lean=True, fp16': ours(lean=True, amp_mode='fp16', init_scale=1024), **PEERS}


def tower(frozen):
    layers = nn.Sequential(*(m for _ in range(48) for m in (nn.Linear(1024, 1024), nn.LayerNorm(1024))))
    return nn.Sequential(nn.Linear(8, 1024), layers.requires_grad_(not frozen), nn.Linear(1024, 10))

def timm_model(name): return partial(timm.create_model, name, num_classes=10)

def vision(small):
    "The two models with their batches, which fill a GPU unless they are `small`"
    return {'ResNet-50': (timm_model('resnet50'), (16, 3, 128, 128) if small else (64, 3, 224, 224)),
            'ViT-S/16': (timm_model('vit_small_patch16_224'), (8 if small else 64, 3, 224, 224))}

VISION = vision(small=not ON_A_GPU)
TOWERS = {'bytes a trainable weight': (partial(tower, False), (4, 8)), 'bytes a frozen weight': (partial(tower, True), (4, 8))}


class Cost(NamedTuple):
    "Of one step. Only the stand-in counts the last three."
    weights: int
    peak: int
    launches: int = 0
    moved: int = 0
    waits: int = 0

@cache
def third_step(prepare, make_model, shape):
    gc.collect()
    before, costs = torch.cuda.memory_allocated(), []
    side = Fastai(make_model(), torch.randn(shape, device='cuda'), prepare)
    def note(_):
        seen = STAND_IN.counts() if STAND_IN else {}
        counted = [sum(n for name, n in seen.items() if name.startswith(kind)) for kind in ('op', 'bytes', 'wait')]
        costs.append(Cost(sum(p.numel() for p in side.model.parameters()), torch.cuda.max_memory_allocated() - before, *counted))
        torch.cuda.reset_peak_memory_stats()
    meter = Callback(after_batch=note)
    meter.order = 1000
    side.learn.add_cb(meter)
    side.steps(3)
    return costs[-1]

def beside(value, base, unit=1): return f'{value/unit:,.0f} ({value/base:.2f})'


def memory(sides):
    def row(prepare):
        towers = [third_step(prepare, *load) for load in TOWERS.values()]
        peaks = [[third_step(side, *load).peak for side in (prepare, sides[BASE])] for load in VISION.values()]
        return *(f'{cost.peak/cost.weights:.2f}' for cost in towers), *(beside(*pair, 2**20) for pair in peaks)
    return Table(f'Peak memory; the models in MiB, and over {BASE}', ['', *TOWERS, *VISION], [[name, *row(prepare)] for name, prepare in sides.items()])


def counts(sides):
    "The peers are left out, since their kernels for a GPU do not run on the stand-in"
    rows = []
    for model, load in (VISION | {'Wide MLP': TOWERS['bytes a trainable weight']}).items():
        base = third_step(sides[BASE], *load)
        for name in (name for name in sides if name not in ('fastai fp32', *PEERS)):
            cost = third_step(sides[name], *load)
            rows.append([model, name, beside(cost.launches, base.launches), beside(cost.moved, base.moved, 2**20), str(cost.waits)])
    return Table(f'What one step asks of a GPU, and over {BASE}', ['model', '', 'launches', 'MiB moved', 'waits'], rows)


def speed(sides, rounds=9):
    columns, steps = [], 5 if ON_A_GPU else 1
    for make_model, shape in VISION.values():
        running = {name: Fastai(make_model(), torch.randn(shape, device=default_device()), prepare) for name, prepare in sides.items()}
        times = {name: [] for name in sides}
        for i in range(rounds):
            for name in [*sides][::-1 if i % 2 else 1]: times[name].append(running[name].step_seconds(steps))
        ratios = [sorted(a/b for a, b in zip(times[name], times[BASE])) for name in sides]
        columns.append([f'{median(r):.2f} ({r[rounds//4]:.2f} to {r[-1 - rounds//4]:.2f})' for r in ratios])
    return Table(f'Step time over {BASE}, with the middle half of {rounds} rounds', ['', *VISION], list(zip(sides, *columns)))


def fashion(folder, part, n):
    def read(kind, skip): return torch.tensor(np.frombuffer(gzip.open(folder/f'{part}-{kind}-ubyte.gz').read(), np.uint8, offset=skip))
    x, y = (read('images-idx3', 16).view(-1, 1, 28, 28)[:n]/255 - .286)/.353, read('labels-idx1', 8)[:n].long()
    return list(zip(x.split(64), y.split(64)))


def small_cnn():
    def block(a, b): return nn.Sequential(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
    return nn.Sequential(block(1, 32), block(32, 64), block(64, 128), nn.Flatten(), nn.Linear(2048, 10))


def learning(sides, folder):
    def trained(prepare, make_model, train, valid, seed, fit):
        set_seed(seed)
        learn = Learner(DataLoaders(train, valid), make_model(), F.cross_entropy, metrics=accuracy).remove_cb(ProgressCallback)
        learn.logger = noop
        prepare(learn)
        fit(learn)
        return learn.final_record
    train, valid = fashion(folder, 'train', 64*400), fashion(folder, 't10k', 10_000)
    def upturned(batches): return [(x.flip(2), y) for x, y in batches]
    def tuned(prepare, lr): return trained(prepare, partial(deepcopy, start), upturned(train), upturned(valid[:32]), 0, lambda o: o.fit(1, lr))[1]
    set_seed(0)
    start = small_cnn()
    trained(noop, lambda: start, train, valid[:1], 0, lambda o: o.fit(1, 2e-3))
    rows = []
    for name, prepare in sides.items():
        scores = [trained(prepare, small_cnn, train, valid, seed, lambda o: o.fit_flat_cos(1, 2e-3))[2] for seed in (0, 1)]
        rows.append([name, tuned(prepare, 1e-5), f'{mean(scores):.2%}'])
    rows.append(['at a rate of zero', tuned(noop, 0.), ''])
    return Table('Learning', ['', 'loss after fine-tuning at 1e-5', 'accuracy from scratch'], [[n, f'{a:.3f} ({a/rows[0][1] - 1:+.1%})', b] for n, a, b in rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('what', nargs='+', choices=['memory', 'counts', 'speed', 'learning'], help='memory needs CUDA, and counts the stand-in')
    parser.add_argument('--rehearse', action='store_true', help='with a tiny model, to try the script on the stand-in')
    parser.add_argument('--fashion', type=Path, default=Path('/usr/share/datasets/fashion-mnist'), help="the folder of Fashion-MNIST's four .gz files")
    parser.add_argument('--out', type=Path, help='also write the tables to this Markdown file')
    args, device = parser.parse_args(), default_device()
    if 'speed' in args.what and STAND_IN and not args.rehearse: parser.error('a time on the stand-in means nothing')
    if 'memory' in args.what and device.type != 'cuda': parser.error('memory needs CUDA, or the stand-in, which `make bench-lean` uses')
    if 'counts' in args.what and not STAND_IN: parser.error('only the stand-in counts: run `make bench-lean`')
    if args.rehearse:
        for loads in VISION, TOWERS: loads.update(dict.fromkeys(loads, (small_cnn, (8, 1, 28, 28))))
    warnings.simplefilter('ignore')
    parts = [f"{describe(device)} {', '.join(f'{p} {version(p)}' for p in ('torch', 'fastai', 'torch-optimi', 'torchao'))}.\n"]
    for what in args.what:
        sides = all_sides(check=what == 'learning')  # The others measure an ordinary step. checks.py measures a checked one.
        print(table := dict(memory=memory, counts=counts, speed=speed, learning=partial(learning, folder=args.fashion))[what](sides), flush=True)
        parts.append(table.to_markdown())
        if args.out: args.out.write_text('\n'.join(parts))


if __name__ == '__main__': main()
