"`max_memory=`, and a batch that runs out of memory"
import gc, re, weakref
from functools import partial

import pytest
from fastai.basics import OptimWrapper, accuracy
from fastai.callback.all import GradientAccumulation, SaveModelCallback
from models import *

from fastamp import ChannelsLast
from fastamp.train.search import Search
from fastamp.utils.memory import peak_bytes

MiB = 2**20

def deep(p=.1): return LM(p=p, depth=8)
def new(device='cpu', lengths=(64,)*3, model=deep, **kwargs): return language(model, lengths, device=device, **kwargs)
def convolutions(): return nn.Sequential(nn.Conv2d(3, 16, 1), *(nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(16)),
                                         nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 1))
def one_wide_layer(): return nn.Sequential(nn.Conv2d(3, 64, 1), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1))
def weighty(): return nn.Sequential(nn.Linear(8, 512), *(nn.Linear(512, 512) for _ in range(12)), nn.Linear(512, 1))
def images(model, device='cuda', **kwargs): return make(model, n=3, shape=(3, 32, 32), device=device, lr=1e-3, **kwargs)

LEARNERS = {'language': (partial(new, 'cuda'), .25, 'logits in small chunks'), 'batchnorm': (partial(images, convolutions), .5, 'recomputed|8-bit activations'),
            'one wide layer': (partial(images, one_wide_layer), .4, 'micro-batches'), 'weights': (partial(make, weighty, n=3, device='cuda', lr=1e-5), .65, 'optimizer')}


@pytest.fixture
def highest(cuda, monkeypatch):
    "Returns the most that the GPU has held since it was last called, whoever has reset torch's count"
    peaks, reset = [], torch.cuda.reset_peak_memory_stats
    def note_and_reset(device=None):
        peaks.append(torch.cuda.max_memory_allocated())
        reset(device)
    def read():
        gc.collect()
        note_and_reset()
        most = max(peaks)
        peaks.clear()
        return most
    monkeypatch.setattr(torch.cuda, 'reset_peak_memory_stats', note_and_reset)
    read()
    return read


def plain_run(new, highest, mode='bf16'):
    "Its losses, and its peak above what other tests have left"
    highest()
    others, learn = torch.cuda.memory_allocated(), new().to_fp16(amp_mode=mode)
    highest()
    learn.fit(1)
    found = losses(learn)
    del learn
    return found, highest() - others


@pytest.mark.parametrize('name', LEARNERS)
def test_a_budget_holds_through_the_whole_job(name, mode, card, highest, capsys, silent):
    new, share, means = LEARNERS[name]
    want, peak = plain_run(new, highest, mode)
    budget = torch.cuda.memory_allocated() + share*peak
    learn = new().to_fp16(amp_mode=mode, max_memory=budget)
    learn.fit(1, cbs=SaveModelCallback(with_opt=True))
    torch.testing.assert_close(losses(learn), want, rtol=.03, atol=0)
    report = learn.amp_report()
    assert re.search(means, report.plan) and report.check == 'safe' and report.peak <= report.max_memory == budget and report.plan in repr(report)
    learn.save('last')
    learn.load('last').fit(1)
    learn.validate()
    assert highest() <= budget
    assert re.fullmatch(f'To fit in .*, fastamp uses {report.plan}. A step peaks at .*\n(Better model.*\n)?', capsys.readouterr().out)


def test_auto_takes_what_the_card_has(card, highest, silent):
    want, peak = plain_run(partial(new, 'cuda'), highest)
    card(.25*peak)
    learn = new('cuda', metrics=accuracy).to_bf16(max_memory='auto')
    learn.lr_find(num_it=3, show_plot=False, suggest_funcs=None)
    learn.fit(1)
    torch.testing.assert_close(losses(learn), want, rtol=.03, atol=0)


def test_it_uses_only_as_many_blocks_as_it_needs():
    def blocks(size):
        learn = new(lengths=(64,), model=lambda: LM(lambda m, h: h, depth=12), loss=lambda p, y: p.square().mean()).to_bf16(max_memory=size, check=False)
        learn.fit(1)
        return learn.amp_state['budget']['plan']['blocks']
    assert 0 < blocks('5 MiB') < blocks('4 MiB') < 12


@pytest.mark.parametrize('room', [1.05, 100])
def test_where_plain_16_bits_fit_nothing_changes(room, mode, device):
    def trained(**options):
        learn = new(device, (16,)*3).to_fp16(amp_mode=mode, **options)
        learn.fit(1)
        return learn
    peak = trained(max_memory='auto').amp_report().peak
    ours = trained(max_memory=room*peak)
    assert ours.amp_report().plan == 'nothing'
    assert_same(state(ours), state(trained()))


def test_a_budget_on_the_cpu(silent):
    learn = new().to_bf16(max_memory='6MB')
    learn.fit(1)
    learn.opt.zero_grad()
    assert 3e6 < peak_bytes(torch.device('cpu'), lambda: learn.fit(1)) + sum(p.nbytes for p in learn.model.parameters()) < 7e6


def test_the_search_takes_few_steps_and_leaves_no_trace(monkeypatch):
    steps, seen = [], []
    monkeypatch.setattr(fastamp.train.meter, 'play_batch', lambda *args, play=fastamp.train.meter.play_batch: steps.append(play(*args)) or None)
    def trained(**options):
        learn = new(cbs=Callback(after_batch=lambda cb: seen.append(cb.iter)))
        learn.fit(1, cbs=MixedPrecision('bf16', **options) if 'max_memory' in options else Planned(**options))
        return learn
    learn = trained(max_memory='4MB')
    assert 2 < len(steps) <= 16 and seen == [0, 1, 2, 0]
    assert_same(state(learn), state(trained(**learn.amp_state['budget']['plan'])))


def test_it_resumes_bit_for_bit_with_no_search(mode, monkeypatch):
    def fresh(): return new(lengths=(32,)*9 + (96, 64)).to_fp16(amp_mode=mode, max_memory='4MB')
    whole = fresh()
    whole.fit(1)
    whole.save('half')
    assert whole.amp_report().larger_batches
    monkeypatch.setattr(Search, 'run', None)
    set_seed(1)
    whole.fit(1)
    resumed = fresh().load('half')
    resumed.fit(1)
    assert_same(state(resumed), state(whole))


def test_it_searches_again_when_the_job_changes(capsys):
    learn = new(lengths=(32,)).to_bf16(max_memory='5MB', check=False)
    def searches():
        learn.fit(1)
        return 'fit in' in capsys.readouterr().out
    assert searches() and not searches()
    learn.model.words.requires_grad_(False)
    assert searches()
    learn.dls = new(lengths=(8,)).dls
    assert searches() and learn.amp_report().plan == 'nothing'


def test_a_later_larger_batch_keeps_the_budget(card, highest, silent):
    budget = torch.cuda.memory_allocated() + 6*MiB
    learn = new('cuda', (8,)*9 + (128, 8), valid=[tokens(12, 128)]).to_bf16(max_memory=budget)
    highest()
    learn.fit(1)
    assert highest() <= budget and learn.amp_report().plan == 'nothing' and 'logits in small chunks' in learn.amp_report().larger_batches


@pytest.mark.parametrize('model', [deep, convolutions])
def test_a_budget_that_nothing_meets_names_one_that_would_do(model, device):
    learn = (new(device, (16,), lambda: LM(depth=2)) if model is deep else images(model, device)).to_bf16(max_memory='100 kB')
    before = copy.deepcopy({k: v.cpu() for k, v in learn.model.state_dict().items()})
    with pytest.raises(MemoryError, match='for weights.*No step was taken') as error: learn.fit(1)
    assert isinstance(error.value, torch.OutOfMemoryError) and ('BatchNorm' in str(error.value)) == (model is convolutions)
    assert_same({k: v.cpu() for k, v in learn.model.state_dict().items()}, before)
    least = re.search(r'would do is ([\d.]+ MiB)', str(error.value))[1]
    del error
    with caught(): learn.to_bf16(max_memory=least).fit(1)


@pytest.mark.parametrize('size', ['8 gigs', 'lots', 0, -5, True, .8, [1]])
def test_a_misspelt_size(size):
    with pytest.raises(ValueError, match="such as '8GB'"): make().to_bf16(max_memory=size)


@pytest.mark.parametrize('how', [lambda learn: learn.to_channels_last(amp_mode='bf16', max_memory='4MB'),
                                 lambda learn: learn.add_cb(ChannelsLast('bf16', max_memory='4MB')),
                                 lambda learn: learn.to_fast('bf16', budget=1, max_memory='4MB')])
def test_other_ways_to_give_it(how):
    learn = how(images(convolutions, 'cpu', bs=8))
    with caught(): learn.fit(1)
    assert learn.amp_report().max_memory == 4e6 and learn.amp_report().plan != 'nothing'


def test_another_optimizer_and_accumulation(card, highest, silent):
    budget = torch.cuda.memory_allocated() + 7*MiB
    learn = new('cuda', (64,)*4, opt_func=partial(OptimWrapper, opt=torch.optim.AdamW), cbs=GradientAccumulation(16))
    highest()
    learn.to_bf16(max_memory=budget).fit(1)
    assert highest() <= budget and learn.amp_report().steps == 2


def test_a_model_that_no_dry_run_can_train_still_keeps_the_budget():
    learn = make(lambda: nn.Sequential(nn.LazyConv2d(3, 1), *one_wide_layer()), n=2, shape=(3, 32, 32)).to_bf16(max_memory='3MB', check=False)
    with pytest.warns(UserWarning, match='search for a plan could not run.*lazy'): learn.fit(1)
    assert 'micro-batches' in learn.amp_report().larger_batches


def test_the_model_is_freed():
    learn = new(lengths=(64,)).to_bf16(max_memory='3MB')
    with caught(): learn.fit(1)
    model = weakref.ref(learn.model)
    del learn
    gc.collect()
    assert model() is None


def test_a_callback_that_passes_the_budget_gets_a_warning(card):
    learn = new('cuda', (8,)).to_bf16(max_memory=torch.cuda.memory_allocated() + 6*MiB)
    with pytest.warns(UserWarning, match='past `max_memory`'): learn.fit(1, cbs=at('after_backward', lambda _: torch.zeros(2*MiB, device='cuda')))
    assert learn.amp_report().steps == 1


# With no option

def test_a_callback_that_holds_the_failed_graph_does_not_keep_its_memory(card):
    held, learn = [], make(lambda: nn.Sequential(*convolutions(), Halfway()), n=1, shape=(3, 32, 32), device='cuda').to_bf16(check=False)
    Hungry.times = 1
    with caught(): learn.fit(1, cbs=at('after_pred', lambda learn: held.append((learn.pred, torch.cuda.memory_allocated()))))
    assert len(held) == 2 and held[1][1] < 1.1*held[0][1]


def room_for(highest, *args, **kwargs): return 1.2*plain_run(partial(new, 'cuda', *args, **kwargs), highest)[1]


@pytest.mark.parametrize('cbs', [list, lambda: GradientAccumulation(16)])
def test_one_long_batch_loses_no_step(cbs, mode, card, highest):
    def trained():
        learn = new('cuda', (16, 16, 16, 96, 16, 96), partial(deep, 0.), cbs=cbs(), lr=1e-4).to_fp16(amp_mode=mode)
        with caught() as warned: learn.fit(1)
        return losses(learn), learn.amp_report(), warned, torch.cat([p.detach().flatten().cpu() for p in learn.model.parameters()])
    want, plain, _, weights = trained()
    card(room_for(highest, (16,)*3))
    got, report, warned, ours = trained()
    torch.testing.assert_close(got, want, rtol=2e-3, atol=0)
    assert (ours - weights).abs().mean() < 2e-6 and (report.steps, report.skipped, report.check) == (plain.steps, 0, 'safe')
    assert len(warned) == 1 and 'Training batch 3 ran out of memory' in warned[0] and 'logits in small chunks' in report.larger_batches


def test_a_large_validation_batch(card, highest):
    def validated(): return images(one_wide_layer).to_bf16().get_preds(dl=loader((torch.randn(128, 3, 32, 32), torch.ones(128, 1))))
    want = validated()
    card(8*MiB)
    with pytest.warns(UserWarning, match='Validation batch 0 ran out.*micro-batches'): assert_same(validated(), want)


class Hungry(torch.autograd.Function):
    "Runs out of memory in the backward pass, as often as it is told to"
    times = 0
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, grad):
        Hungry.times -= 1
        if Hungry.times >= 0: raise torch.OutOfMemoryError('on purpose')
        return grad

class Halfway(nn.Module):
    def forward(self, x): return Hungry.apply(x)

@pytest.mark.parametrize('batch', [0, 1, 3])
def test_running_out_in_the_backward_pass_counts_nothing_twice(batch, mode):
    def trained(times):
        learn = make(lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), Halfway(), *mlp()), n=4, cbs=GradientAccumulation(32))
        with caught(): learn.to_fp16(amp_mode=mode, init_scale=8).fit(1, cbs=at('before_batch', lambda _: setattr(Hungry, 'times', times), batch=batch))
        return state(learn)
    assert_same(trained(2), trained(0))


def test_if_nothing_fits_one_error_says_where_the_memory_goes(card):
    learn = images(convolutions).to_bf16()
    before = state(learn)[0]
    card(MiB)
    with pytest.raises(MemoryError, match='even with .*recomputed.*for weights.*cannot be split.*BatchNorm.*max_memory') as error: learn.fit(1)
    assert isinstance(error.value, torch.OutOfMemoryError) and error.value.__context__ is None
    assert_same(dict(learn.model.state_dict()), before)


def test_a_batch_whose_input_was_overwritten_is_not_run_again():
    class Overwrites(nn.Linear):
        def forward(self, x): return Hungry.apply(super().forward(x.mul_(2)))
    learn, Hungry.times = make(lambda: Overwrites(8, 1)).to_bf16(check=False), 1
    with pytest.raises(torch.OutOfMemoryError): learn.fit(1)
