"Memory, step time and accuracy of `lean=` beside its peers. The method is in nbs/guide/benchmarks.qmd."
import argparse, gc, gzip, sys, warnings
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median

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
        with torch.compiler.set_stance('default' if default_device().type == 'cuda' and 'fakecuda' not in sys.modules else 'force_eager'): super().step()


SIDES = {'fastai fp32': noop, 'fastai bf16': lambda o: o.add_cb(theirs.MixedPrecision('bf16')), BASE: lambda o: o.to_bf16(),
         'lean weights and optimizer': lambda o: o.to_bf16(lean=['weights', 'optimizer']), 'lean=True': lambda o: o.to_bf16(lean=True),
         'lean=True, fp16': lambda o: o.to_fp16(lean=True, init_scale=1024),
         'optimi, Kahan sums': lambda o: with_optimizer(in_bf16(o), optimi.AdamW, triton=False), 'torchao 8-bit Adam': lambda o: with_optimizer(o, AO)}


def tower(frozen):
    layers = nn.Sequential(*(m for _ in range(48) for m in (nn.Linear(1024, 1024), nn.LayerNorm(1024))))
    return nn.Sequential(nn.Linear(8, 1024), layers.requires_grad_(not frozen), nn.Linear(1024, 10))

VISION = {'ResNet-50': (partial(timm.create_model, 'resnet50', num_classes=10), (16, 3, 128, 128)),
          'ViT-S/16': (partial(timm.create_model, 'vit_small_patch16_224', num_classes=10), (8, 3, 224, 224))}
TOWERS = {'bytes a trainable weight': (partial(tower, False), (4, 8)), 'bytes a frozen weight': (partial(tower, True), (4, 8))}


def later_peak(prepare, make_model, shape):
    "The most that the GPU holds during the third step, and the number of weights"
    gc.collect()
    before, peaks = torch.cuda.memory_allocated(), []
    side = Fastai(make_model(), torch.randn(shape, device='cuda'), prepare)
    side.learn.add_cb(Callback(after_step=lambda _: (peaks.append(torch.cuda.max_memory_allocated() - before), torch.cuda.reset_peak_memory_stats())))
    side.steps(3)
    return peaks[-1], sum(p.numel() for p in side.model.parameters())


def memory(sides):
    peaks = {name: [later_peak(prepare, *load) for load in (TOWERS | VISION).values()] for name, prepare in sides.items()}
    rows = [[name, *(f'{size/n:.2f}' for size, n in found[:2]), *(f'{a/2**20:.0f} ({a/b:.2f})' for (a, _), (b, _) in zip(found[2:], peaks[BASE][2:]))]
            for name, found in peaks.items()]
    return Table(f'Peak memory; the models in MiB, and over {BASE}', ['', *TOWERS, *VISION], rows)


def speed(sides, rounds=5):
    columns = []
    for make_model, shape in VISION.values():
        running = {name: Fastai(make_model(), torch.randn(shape, device=default_device()), prepare) for name, prepare in sides.items()}
        times = {name: [] for name in sides}
        for i in range(rounds):
            for name in [*sides][::-1 if i % 2 else 1]: times[name].append(running[name].step_seconds(1))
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
    parser.add_argument('what', nargs='+', choices=['memory', 'speed', 'learning'], help='memory needs CUDA, or the stand-in')
    parser.add_argument('--fashion', type=Path, default=Path('/usr/share/datasets/fashion-mnist'), help="the folder of Fashion-MNIST's four .gz files")
    parser.add_argument('--out', type=Path, help='also write the tables to this Markdown file')
    args, device = parser.parse_args(), default_device()
    if 'speed' in args.what and 'fakecuda' in sys.modules: parser.error('a time on the stand-in means nothing')
    if 'memory' in args.what and device.type != 'cuda': parser.error('memory needs CUDA: `make bench-lean` uses the stand-in if there is no GPU')
    warnings.simplefilter('ignore')
    sides = {name: prepare for name, prepare in SIDES.items() if name != 'fastai bf16' or device.type == 'cuda'}
    parts = [f"{describe(device)} {', '.join(f'{p} {version(p)}' for p in ('torch', 'fastai', 'torch-optimi', 'torchao'))}.\n"]
    for what in args.what:
        print(table := dict(memory=memory, speed=speed, learning=partial(learning, folder=args.fashion))[what](sides), flush=True)
        parts.append(table.to_markdown())
        if args.out: args.out.write_text('\n'.join(parts))


if __name__ == '__main__': main()
