"What one check costs, and what all add to a fit of 1,000 steps and to its peak of memory. The method is in nbs/guide/benchmarks.qmd."
import argparse, gc, sys, time, warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from fastai.basics import Callback, DataLoaders, Learner, default_device, nn, noop
from fastai.callback.all import ProgressCallback
from sides import Fastai
from torchvision.models import resnet18
from workloads import Encoder, workloads

from fastamp.train.plugin import Plugin
from fastamp.utils.display import Table
from fastamp.utils.hardware import describe, model_device, synchronize
from fastamp.utils.memory import peak_bytes


def learner(make_model, x, n, **options):
    "It trains on one batch `n` times an epoch. So its loss falls to nothing, which calls for the most checks."
    torch.manual_seed(0)
    batch = x, torch.randint(10, (len(x),), device=x.device)
    learn = Learner(DataLoaders([batch]*n, [batch]*max(n//10, 1)), make_model().to(x.device), F.cross_entropy, lr=1e-4)
    learn.remove_cb(ProgressCallback).logger = noop
    return learn.to_bf16(**options)


def steps_for_a_check(make_model, x, mode):
    "What a first check adds to a fit of one step, over the time of a step in the same round. Later checks cost less."
    side = Fastai(make_model(), x, lambda learn: learn.to_fp16(amp_mode=mode))
    n = max(2, round(.1/side.step_seconds(2)))
    def fit_time():
        start = time.perf_counter()
        side.steps(1)
        return time.perf_counter() - start
    def one_round():
        side.put_off_checks()
        step, plain = side.step_seconds(n), fit_time()
        side.learn.amp_state['checks'].clear()
        return (fit_time() - plain)/step
    return f'{median(one_round() for _ in range(11)):.1f}'


class Stopwatch(Callback):
    order = 100
    def __init__(self): self.times = {(training, checked): [] for training in (True, False) for checked in (True, False)}
    def before_batch(self): self.started = time.perf_counter()
    def after_batch(self):
        synchronize(self.x.device)
        self.times[self.training, self.mixed_precision._fit.batch.recording is not None].append(time.perf_counter() - self.started)


def share_of_time(make_model, x):
    "How many batches of ten epochs are checked, and the share of the time by which those exceed the others"
    watch = Stopwatch()
    learner(make_model, x, 100).fit(10, cbs=watch)
    times = watch.times
    extra = sum(seconds - median(times[training, False]) for training in (True, False) for seconds in times[training, True])
    return f'{len(times[True, True])} + {len(times[False, True])}', f'{extra/sum(map(sum, times.values())):.1%}'


class PeakOfEpoch(Plugin):
    "By the time that an epoch starts, `lean` has made the weights compact"
    def _around_epoch(self, run):
        weights = sum(p.numel()*p.element_size() for p in self.model.parameters())
        self.peak = weights + peak_bytes(model_device(self.model), run)


def peak_ratio(make_model, x, **options):
    "The peak of three steps and a validation, with checks over without"
    def peak(check):
        gc.collect()
        learner(make_model, x, 3, check=check, **options).fit(1, cbs=(meter := PeakOfEpoch()))
        return meter.peak
    return f'{peak(True)/peak(False):.2f}'


def with_frozen_embedding():
    model = Encoder(256, 4)
    model.embed = nn.Embedding(250_000, 256, dtype=torch.bfloat16).requires_grad_(False)
    return model


def with_frozen_body():
    model = resnet18(num_classes=10).requires_grad_(False)
    model.fc.requires_grad_()
    return model


def time_table(loads):
    rows = [[name, *(steps_for_a_check(*load, mode) for mode in ('bf16', 'fp16')), *share_of_time(*load)] for name, load in loads.items()]
    return Table('The time of checks', ['', 'one in bf16, in steps', 'in fp16', 'checks in 1,000 steps, training + validation', 'their share of the time'], rows)


def memory_table(loads):
    tokens = loads['Transformer'][1]
    images = torch.randn(32, 3, 128, 128, device=tokens.device)
    loads = loads | {'ResNet-18 at 128 px': (partial(resnet18, num_classes=10), images), 'A large frozen embedding': (with_frozen_embedding, tokens),
                     'A frozen ResNet-18, with a new head': (with_frozen_body, images)}
    rows = [[name, peak_ratio(*load), peak_ratio(*load, lean=True)] for name, load in loads.items()]
    return Table('Peak memory with checks, over that without', ['', 'bf16', 'lean'], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('part', choices=['time', 'memory'])
    parser.add_argument('--out', type=Path, help='also write the table to this Markdown file')
    args, device = parser.parse_args(), default_device()
    warnings.simplefilter('ignore')
    loads = {name: (make_model, x.to(device)) for name, (make_model, x) in workloads(device.type == 'cpu' or 'fakecuda' in sys.modules).items()}
    table, header = (time_table if args.part == 'time' else memory_table)(loads), f"{describe(device)} torch {version('torch')}."
    print(f'{header}\n{table!r}')
    if args.out: args.out.write_text(f'{header}\n\n{table.to_markdown()}')


if __name__ == '__main__': main()
