"What `lean` asks of a GPU. A card that holds a step holds the whole job."
import gc, sys
from functools import partial

import pytest
from fastai.basics import SGD, OptimWrapper
from fastai.callback.all import GradientAccumulation, SaveModelCallback
from helpers import *
from test_lean import vector

pytestmark = pytest.mark.skipif('fakecuda' not in sys.modules, reason='it steers the stand-in')
fakecuda = sys.modules.get('fakecuda')


class Adapted(nn.Module):
    def __init__(self): super().__init__(); self.base, self.a, self.b = nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 16), nn.Linear(16, 256)
    def forward(self, x): return self.base(x) + self.b(self.a(x))

def tower(): return nn.Sequential(nn.Linear(8, 256), *(nn.Linear(256, 256) for _ in range(16)), nn.Linear(256, 1))
def one_large(): return nn.Sequential(nn.Linear(8, 3000), nn.Linear(3000, 3000), nn.Linear(3000, 1))
def adapters(): return nn.Sequential(nn.Linear(8, 256), *(Adapted() for _ in range(24)), nn.Linear(256, 1))

def new(model=tower, mode='bf16', check=True, **kwargs):
    return make(model, **dict(n=3, bs=4, lr=1e-4, device='cuda') | kwargs).to_fp16(amp_mode=mode, lean=True, check=check)

def model_bytes(learn): return sum(p.nbytes for p in learn.model.parameters())

def step_peak(learn):
    "The most that `learn` holds in its last training step"
    gc.collect()
    others, peaks = torch.cuda.memory_allocated() - model_bytes(learn), []
    def note(learn):
        peaks.append(torch.cuda.max_memory_allocated() - others)
        torch.cuda.reset_peak_memory_stats()
    learn.fit(1, cbs=at('after_batch', note))
    return peaks[-1]

def assert_on_the_card(learn):
    assert {(type(p), p.dtype, p.device.type, len(vars(p))) for p in learn.model.parameters()} == {(nn.Parameter, torch.float32, 'cuda', 0)}

def on_host(learn): return pickle_round_trip((dict(learn.model.state_dict()), learn.opt.state_dict()['state']))

def pickle_round_trip(x):
    torch.save(x, 'state.pt')
    return torch.load('state.pt', 'cpu')


def whole_job(new_learner):
    "Find a rate, train with the best model kept, save, resume in a new learner, and validate"
    learn = new_learner()
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.fit(2, cbs=SaveModelCallback(with_opt=True))
    assert_on_the_card(learn)
    learn.save('last')
    del learn
    gc.collect()
    learn = new_learner().load('last')
    learn.fit(1)
    learn.validate()
    assert_on_the_card(learn)
    return on_host(learn)

@pytest.mark.parametrize('model, mode', [(tower, 'bf16'), (tower, 'fp16'), (one_large, 'bf16')])
def test_a_card_that_holds_a_step_holds_the_whole_job(model, mode, card):
    reference, peak = whole_job(partial(new, model, mode)), step_peak(new(model, mode, check=False))
    gc.collect()
    card(1.05*peak)
    with caught() as warned: assert_same(whole_job(partial(new, model, mode)), reference)
    assert model is one_large or not warned  # The check needs one weight in fp32.


@pytest.mark.parametrize('opt_func', [None, partial(OptimWrapper, opt=torch.optim.AdamW)], ids=['fastai', 'torch'])
def test_a_card_that_barely_holds_the_fp32_model(opt_func, card):
    new_learner = partial(new, adapters, **dict(opt_func=opt_func) if opt_func else {})
    def job():
        learn = new_learner()
        for _ in range(2): learn.fit(1)
        learn.save('last')
        learn.load('last').validate()
        assert_on_the_card(learn)
        return vector(learn.model)
    with caught():
        reference, size = job(), model_bytes(new_learner())
        gc.collect()
        card((1.2 if opt_func else 1.04)*size)
        assert_same(job(), reference)


def test_state_that_waits_on_the_host_serves_a_plain_fit(card):
    def job(size):
        learn = new(opt_func=partial(SGD, mom=.9))
        card(size*model_bytes(learn))
        learn.fit(1)
        card(2**30)
        learn.to_fp32().fit(1)
        return on_host(learn)
    assert_same(job(2.2), job(100))


@pytest.mark.parametrize('share', [1.01, 1.15, 1.3, 1.5, 1.7])
def test_running_out_of_memory_gives_one_error_and_an_ordinary_model(share, mode, card):
    learn = new(mode=mode)
    before = vector(learn.model)
    card(share*model_bytes(learn))
    with caught(), pytest.raises(torch.OutOfMemoryError) as raised: learn.fit(1)
    assert raised.value.__context__ is None
    assert_on_the_card(learn)
    assert_same(vector(learn.model), before)
    card(2**30)
    learn.fit(1)


def test_a_state_dict_in_mid_fit_on_a_full_card(card):
    def job():
        saved = []
        def save_and_shrink(learn):
            weights = learn.model.state_dict()
            saved.append(pickle_round_trip(weights))
            for t in weights.values(): t.mul_(.9)
        (learn := new(check=False)).fit(2, cbs=at('after_step', save_and_shrink, batch=1))
        return saved, on_host(learn)
    reference, peak = job(), step_peak(new(check=False))
    gc.collect()
    card(1.05*peak)
    assert_same(job(), reference)


def test_an_interrupt_on_a_full_card(card, silent):
    learn = new(adapters, bs=64, check=False)
    card(1.04*model_bytes(learn))
    with pytest.raises(KeyboardInterrupt): learn.fit(1, cbs=at('before_backward', throw(KeyboardInterrupt), batch=2))
    assert_on_the_card(learn)


def test_a_card_that_a_callback_has_filled_loses_no_weight(card):
    reference = new(adapters)
    reference.fit(1)
    reference, hoard = vector(reference.model), []
    gc.collect()
    learn = new(adapters)
    card(1.04*model_bytes(learn))
    with pytest.warns(UserWarning, match='no room'):
        learn.fit(1, cbs=Callback(after_epoch=lambda _: hoard.append(torch.empty(2**19, dtype=torch.uint8, device='cuda'))))
    assert {type(p) for p in learn.model.parameters()} == {nn.Parameter}
    assert_same(vector(learn.model), reference)
    hoard.clear()
    learn.fit(1)
    assert_on_the_card(learn)


@pytest.mark.parametrize('cbs', [[], [GradientAccumulation(8)]], ids=['plain', 'accumulating'])
def test_bytes_for_a_weight_through_a_fit(cbs, mode, card):
    "With the later checks, a validation, and in fp16 the search for the loss scale"
    def model(): return nn.Sequential(nn.Linear(8, 1024), *(m for _ in range(24) for m in (nn.Linear(1024, 1024), nn.LayerNorm(1024))), nn.Linear(1024, 1))
    learn, peaks = new(model, mode, lr=1e-5, n=4, cbs=cbs), []
    others = torch.cuda.memory_allocated() - model_bytes(learn)
    torch.cuda.reset_peak_memory_stats()
    learn.fit(2, cbs=Callback(after_epoch=lambda _: peaks.append(torch.cuda.max_memory_allocated() - others)))
    assert peaks[-1]/(model_bytes(learn)/4) < 7.5


def convs(): return nn.Sequential(nn.Conv2d(3, 32, 3), *(m for _ in range(4) for m in (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())),
                                  nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1))

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.place, self.layer, self.head = nn.Parameter(torch.zeros(32, 128)), nn.TransformerEncoderLayer(128, 2, 256, 0., batch_first=True), nn.Linear(128, 1)
    def forward(self, x): return self.head(self.layer(x + self.place[:x.shape[1]])).mean(1)

@pytest.mark.parametrize('model, shape', [(convs, (3, 12, 12)), (Encoder, (16, 128))])
def test_what_a_step_costs_beside_plain_bf16(model, shape, cuda, silent):
    def cost(parts):
        learn, seen = make(model, n=3, bs=4, shape=shape, device=cuda).to_bf16(lean=parts, check=False), []
        learn.dls.train[:] = [tuple(t.cuda() for t in batch) for batch in learn.dls.train]
        learn.fit(1, cbs=at('after_batch', lambda _: seen.append(fakecuda.counts()), 100))
        return np.array([sum(n for name, n in seen[-1].items() if name.startswith(kind)) for kind in ('op', 'bytes', 'wait')])
    plain = cost(False)
    assert (cost(['weights', 'optimizer'])/plain <= [1.05, 1, 1]).all()  # Such small models have few weights to make up for the fixed launches.
    assert (cost(True)/plain <= [2, 1.4, 1]).all()
