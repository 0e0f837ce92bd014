"Step time and memory of fastamp beside its peers, on whatever device there is. The method is in nbs/guide/benchmarks.qmd."
import argparse, gc, math, os, sys, time, warnings
from functools import partial
from importlib.metadata import version
from itertools import count
from pathlib import Path
from statistics import geometric_mean, median

import fastai.callback.fp16 as theirs
import torch
from fastai.torch_core import default_device
from sides import Bare, Fastai, Lightning
from workloads import workloads

from fastamp.core.hardware import describe
from fastamp.compute.memory import peak_bytes, saved_bytes
from fastamp.core.display import Table

BASE, FAST, TUNED_LOOP = 'fastai fp32', 'fastamp to_fast', 'bare loop, tuned'
TURN = .1  # Seconds of steps


def main_sides(device, args):
    def fastai(prepare): return partial(Fastai, prepare=prepare)
    search = dict(compile=False, budget=args.budget/8) if args.no_compile else dict(budget=args.budget)
    sides = {BASE: fastai(lambda o: o), 'fastai bf16': fastai(lambda o: o.add_cb(theirs.MixedPrecision('bf16'))),
             'fastai fp16': fastai(lambda o: o.add_cb(theirs.MixedPrecision('fp16'))),
             'fastamp bf16': fastai(lambda o: o.to_bf16()), 'fastamp fp16': fastai(lambda o: o.to_fp16()),
             FAST: fastai(lambda o: o.to_fast(**search, verbose=False)), 'Lightning bf16-mixed': Lightning, 'bare loop, fp32': Bare}
    return sides | ({TUNED_LOOP: partial(Bare, tuned=True)} if device.type == 'cuda' and not args.no_compile else {})


def candidates(x, args):
    "The set-ups that `to_fast` chooses from, to be timed again"
    setups = [(mode, last, False) for mode in ('fp32', 'bf16', 'fp16') for last in (False, True)[:1 + (x.ndim == 4)]]
    if x.is_cuda and not args.no_compile: setups += [('bf16', x.ndim == 4, how) for how in (True, 'reduce-overhead')]
    return {setup: partial(Fastai, prepare=lambda o, setup=setup: o.to_fast(*setup, tf32=x.is_cuda)) for setup in setups}


def ratio(times, a, b): return median(x/y for x, y in zip(times[a], times[b]))


def check_seconds(side):
    "What the first-batch check adds to a fit"
    def fit_time(check):
        if check: side.learn.amp_state['checks'].clear()
        start = time.perf_counter()
        side.steps(1)
        return time.perf_counter() - start
    return median(fit_time(True) - fit_time(False) for _ in range(3))


def measure(make_model, x, args):
    "Each side's step time in every round, its memory, and some facts about fastamp's"
    sides, times, counts = {}, {}, {}
    for name, make in (main_sides(x.device, args) | candidates(x, args)).items():
        if name == 'Lightning bf16-mixed' and args.no_lightning: continue
        torch.manual_seed(0)
        sides[name], times[name] = make(make_model(), x), []
        if x.is_cuda: sides[name].steps(5)  # Autotuning and graph capture
        counts[name] = max(1, round(TURN/sides[name].step_seconds(1)))
    # A machine's speed drifts within seconds, so turns are short, and the sides that matter most stand next to the base.
    near = ['fastamp bf16', BASE, 'fastamp fp16', FAST]
    order = [n for n in sides if isinstance(n, str) and n not in near] + near + [n for n in sides if not isinstance(n, str)]
    deadline = math.inf
    for i in count():
        if i == 3: deadline = time.perf_counter() + args.seconds
        if i >= 5 and time.perf_counter() > deadline: break
        for name in order[::-1 if i % 2 else 1]:
            if i >= 3 and ratio(times, name, BASE) > 5 or i >= 9 and not isinstance(name, str) and ratio(times, name, FAST) > 1.15: order.remove(name)
            else: times[name].append(sides[name].step_seconds(counts[name]))
    memory = {name: (None if side.compiled else saved_bytes(side.model, partial(side.steps, 1)), side.held_bytes() + peak_bytes(x.device, partial(side.steps, 1)))
              for name, side in sides.items() if isinstance(name, str)}
    fast = sides[FAST].learn
    report = fast.amp_report()
    return dict(times=times, memory=memory, chosen=', '.join([report.amp_mode, report.layout] + ['compiled']*bool(fast.tuned.compile)),
                over_best=max(ratio(times, FAST, name) for name in sides if not isinstance(name, str)),
                check=max(check_seconds(sides[name])/median(times[name]) for name in ('fastamp bf16', 'fastamp fp16')))


def tables(results, device):
    loads, names = list(results), list(next(iter(results.values()))['memory'])
    def row(label, values, digits=2): return [label, *(f'{v:.{digits}f}' for v in values), f'{geometric_mean(values):.{digits}f}']
    def over(a, b): return [ratio(r['times'], a, b) for r in results.values()]
    def megabytes(name, i): return ['' if (n := r['memory'][name][i]) is None else f'{n/2**20:.1f}' for r in results.values()]
    speed = [[f'{BASE} (ms)', *(f"{median(r['times'][BASE])*1e3:.3g}" for r in results.values()), ''], *(row(n, over(n, BASE)) for n in names[1:])]
    more = [['to_fast chose', *(r['chosen'] for r in results.values()), ''], row('to_fast over its best candidate', [r['over_best'] for r in results.values()])]
    if device.type == 'cuda':
        pairs = ('fastamp bf16', 'fastai bf16'), ('fastamp fp16', 'fastai fp16'), (FAST, 'fastai bf16'), (FAST, TUNED_LOOP)
        more += [row(f'{a} over {b}', over(a, b)) for a, b in pairs if b in names]
    more.append(['rounds', *(len(r['times'][BASE]) for r in results.values()), ''])
    more.append(['first-batch check, in steps', *(f"{r['check']:.1f}" for r in results.values()), ''])
    return [Table(f"Step time over {BASE}", ['', *loads, 'geometric mean'], speed), Table('Further figures', ['', *loads, 'geometric mean'], more),
            *(Table(title, ['', *loads], [[n, *megabytes(n, i)] for n in names]) for i, title in enumerate(['Saved activations (MiB)', 'Peak memory (MiB)']))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seconds', type=float, default=130, help='of rounds for each workload')
    parser.add_argument('--budget', type=float, default=60, help="for to_fast's search")
    parser.add_argument('--only', nargs='+', metavar='WORKLOAD')
    parser.add_argument('--no-lightning', action='store_true', help='it takes minutes on a CPU without 16-bit arithmetic')
    parser.add_argument('--no-compile', action='store_true', help='leave out all that compiles, and shorten the search')
    parser.add_argument('--small', action='store_true', help="the CPU's workloads, on any device")
    parser.add_argument('--out', type=Path, help='also write the tables to this Markdown file')
    args, device, results = parser.parse_args(), default_device(), {}
    warnings.simplefilter('ignore')
    loads = workloads(args.small or device.type == 'cpu')
    if unknown := set(args.only or ()) - set(loads): parser.error(f"no workload {', '.join(unknown)}; there are {', '.join(loads)}")
    versions = ', '.join(f'{p} {version(p)}' for p in ('torch', 'fastai', 'lightning'))
    header = f'{describe(device)} {os.cpu_count()} CPU cores. Python {sys.version.split()[0]}, {versions}.'
    print(header)
    for name in args.only or loads:
        print(f'Timing {name}', flush=True)
        results[name] = measure(loads[name][0], loads[name][1].to(device), args)
        gc.collect(); torch.compiler.reset()
        part = f' **Only {len(results)} of the {len(loads)} workloads.**'*(len(results) < len(loads))
        if args.out: args.out.write_text('\n'.join([header + part + '\n', *(t.to_markdown() for t in tables(results, device))]))
    for table in tables(results, device): print(f'\n{table!r}')


if __name__ == '__main__': main()
