"Step time and memory of fastamp beside its peers, on whatever device there is. The method is in nbs/guide/benchmarks.qmd."
import argparse, gc, math, os, sys, time, warnings
from functools import partial
from importlib.metadata import version
from itertools import count
from pathlib import Path
from statistics import geometric_mean, median, quantiles

import fastai.callback.fp16 as theirs
import torch
from fastai.torch_core import default_device
from sides import ByHand, Fastai, Lightning
from workloads import held_out, workloads

from fastamp.utils.memory import saved_bytes
from fastamp.utils.display import Table
from fastamp.utils.hardware import describe, kernels
from fastamp.utils.modes import AMPMode

BASE, FAST, LAST = 'fastai fp32', 'fastamp to_fast', 'fastamp bf16, channels-last'
HAND, FABRIC, COMPILED = 'by hand, fp32', 'by hand, bf16', 'by hand, bf16, compiled'
TURN = .1  # Seconds of steps


def main_sides(device, args):
    def fastai(prepare): return partial(Fastai, prepare=prepare)
    search = dict(compile=False, budget=args.budget/8) if args.no_compile else dict(budget=args.budget)
    sides = {BASE: fastai(lambda o: o)}
    if device.type == 'cuda': sides |= {f'fastai {mode}': fastai(lambda o, mode=mode: o.add_cb(theirs.MixedPrecision(mode))) for mode in ('bf16', 'fp16')}
    sides |= {'fastamp bf16': fastai(lambda o: o.to_bf16()), 'fastamp fp16': fastai(lambda o: o.to_fp16()), LAST: fastai(lambda o: o.to_channels_last('bf16')),
              FAST: fastai(lambda o: o.to_fast(**search, verbose=False)), HAND: partial(ByHand, precision='32-true')}
    if kernels(device, AMPMode.BF16) != 'native': return sides  # torch's own bf16 is then over ten times slower than fp32, and nobody would use it.
    sides |= {FABRIC: partial(ByHand, precision='bf16-mixed'), "Lightning's Trainer, bf16": Lightning}
    return sides | ({COMPILED: partial(ByHand, precision='bf16-mixed', compiled=True)} if device.type == 'cuda' and not args.no_compile else {})


def ratio(times, a, b): return median(x/y for x, y in zip(times[a], times[b]))


def spread(times, a, b):
    "Half the range of the middle half of the rounds' ratios, over their median"
    low, middle, high = quantiles(x/y for x, y in zip(times[a], times[b]))
    return (high - low)/2/middle


def measure(make_model, x, args):
    "Each side's step time in every round, its memory, and some facts about fastamp's"
    sides, times, counts = {}, {}, {}
    for name, make in main_sides(x.device, args).items():
        torch.manual_seed(0)
        sides[name], times[name] = make(make_model(), x), []
        if x.is_cuda: sides[name].steps(5)  # Autotuning and graph capture
        counts[name] = max(1, round(TURN/sides[name].step_seconds(1)))
    order = list(sides)  # A machine's speed drifts within seconds, so turns are short.
    deadline = math.inf
    for i in count():
        if i == 3: deadline = time.perf_counter() + args.seconds
        if i >= 5 and time.perf_counter() > deadline: break
        for name in order[::-1 if i % 2 else 1]: times[name].append(sides[name].step_seconds(counts[name]))
    for side in sides.values(): side.put_off_checks()
    memory = {name: (None if side.compiled else saved_bytes(side.model, partial(side.steps, 1)), side.peak_bytes()) for name, side in sides.items()}
    fast = sides[FAST].learn
    report = fast.amp_report()
    torchs_kernels = [] if fast.tuned.kernels or x.is_cuda else ["torch's kernels"]
    return dict(times=times, memory=memory, chosen=', '.join([report.amp_mode, report.layout] + ['compiled']*bool(fast.tuned.compile) + torchs_kernels))


def tables(results):
    loads, names = list(results), list(next(iter(results.values()))['memory'])
    def row(label, values, digits=2): return [label, *(f'{v:.{digits}f}' for v in values), f'{geometric_mean(values):.{digits}f}']
    def over(a, b): return [ratio(r['times'], a, b) for r in results.values()]
    def megabytes(name, i): return ['' if (n := r['memory'][name][i]) is None else f'{n/2**20:.1f}' for r in results.values()]
    def typical_spread(a, b): return f"±{median(spread(r['times'], a, b) for r in results.values()):.0%}"
    def facts(label, f): return [label, *map(f, results.values()), '', '']
    rows = [facts(f'{BASE} (ms)', lambda r: f"{median(r['times'][BASE])*1e3:.3g}"), *([*row(n, over(n, BASE)), typical_spread(n, BASE)] for n in names[1:])]
    pairs = (LAST, FABRIC), ('fastamp bf16', 'fastai bf16'), ('fastamp fp16', 'fastai fp16'), (FAST, 'fastai bf16')
    rows += [[*row(f'{a} over {b}', over(a, b)), typical_spread(a, b)] for a, b in pairs if b in names]
    rows += [[*row('to_fast over the best by hand', [*map(max, zip(*(over(FAST, n) for n in names if n.startswith('by hand')), [0]*len(loads)))]), ''],
             facts('to_fast chose', lambda r: r['chosen']), facts('rounds', lambda r: len(r['times'][BASE]))]
    memory = [[n, *(f'{saved} / {peak}' if saved else peak for saved, peak in zip(megabytes(n, 0), megabytes(n, 1)))] for n in names]
    return [Table(f"Step time over {BASE}", ['', *loads, 'geometric mean', 'spread'], rows), Table('Saved activations / peak memory (MiB)', ['', *loads], memory)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seconds', type=float, default=70, help='of rounds for each workload')
    parser.add_argument('--budget', type=float, default=30, help="for to_fast's search")
    parser.add_argument('--only', nargs='+', metavar='WORKLOAD')
    parser.add_argument('--no-compile', action='store_true', help='leave out all that compiles, and shorten the search')
    parser.add_argument('--small', action='store_true', help="the CPU's workloads, on any device")
    parser.add_argument('--held-out', action='store_true', help='other models, on which no kernel choice was tuned')
    parser.add_argument('--out', type=Path, help='also write the tables to this Markdown file')
    args, device, results = parser.parse_args(), default_device(), {}
    warnings.simplefilter('ignore')
    loads = held_out() if args.held_out else workloads(args.small or device.type == 'cpu')
    if unknown := set(args.only or ()) - set(loads): parser.error(f"no workload {', '.join(unknown)}; there are {', '.join(loads)}")
    versions = ', '.join(f'{p} {version(p)}' for p in ('torch', 'fastai', 'lightning'))
    command = ' '.join(['benchmarks/run.py', *sys.argv[1:]])
    header = f'{describe(device)} {os.cpu_count()} CPU cores. Python {sys.version.split()[0]}, {versions}. Command: `{command}`.'
    print(header)
    for name in args.only or loads:
        print(f'Timing {name}', flush=True)
        results[name] = measure(loads[name][0], loads[name][1].to(device), args)
        gc.collect(); torch.compiler.reset()
        part = f' **Only {len(results)} of the {len(loads)} workloads.**'*(len(results) < len(loads))
        if args.out: args.out.write_text('\n'.join([header + part + '\n', *(t.to_markdown() for t in tables(results))]))
    for table in tables(results): print(f'\n{table!r}')


if __name__ == '__main__': main()
