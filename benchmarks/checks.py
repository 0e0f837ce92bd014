"What the checks add to a fit of 1,000 steps, and to its peak of memory. The method is in nbs/guide/benchmarks.qmd."
import argparse, gc, time, warnings
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from fastai.basics import Callback, DataLoaders, Learner, default_device, nn, noop
from fastai.callback.all import ProgressCallback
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--only', nargs='+', metavar='WORKLOAD')
    parser.add_argument('--no-time', action='store_true', help='measure only memory')
    parser.add_argument('--out', type=Path, help='also write the table to this Markdown file')
    args, device, rows = parser.parse_args(), default_device(), []
    warnings.simplefilter('ignore')
    loads = workloads(device.type == 'cpu')
    loads['A large frozen embedding'] = with_frozen_embedding, loads['Transformer'][1]
    for name in args.only or loads:
        make_model, x = loads[name][0], loads[name][1].to(device)
        timed = ('', '') if args.no_time or 'frozen' in name else share_of_time(make_model, x)
        rows.append([name, *timed, peak_ratio(make_model, x), peak_ratio(make_model, x, lean=True)])
        print(*rows[-1], flush=True)
    table = Table('What checks add, in bf16', ['', 'checks, in training + validation', 'share of the time', 'peak', 'peak under lean'], rows)
    header = f"{describe(device)} torch {version('torch')}."
    print(f'{header}\n{table!r}')
    if args.out: args.out.write_text(f'{header}\n\n{table.to_markdown()}')


if __name__ == '__main__': main()
