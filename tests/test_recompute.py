"Recomputing and micro-batches change no result"
import gc, weakref

import pytest, timm, transformers
from fastai.basics import SGD, CancelBatchException
from fastai.callback.all import GradientAccumulation, MixUp
from fastai.text.all import AWD_LSTM, get_language_model, rnn_cbs
from models import *
from torchvision.models import resnet18

from fastamp.utils.memory import peak_bytes

class Odd(nn.Module):
    "Keeps a count, draws from Python's generator, and is called by name"
    def __init__(self):
        super().__init__()
        self.a, self.b, self.count = nn.utils.spectral_norm(nn.Linear(8, 8)), nn.Linear(8, 8), 0
    def forward(self, *, x, log):
        self.count += 1
        log.append(self.count)
        return x + random.random()*self.b(self.a(x).sin())*(1 + self.count % 3 + len(log))/9

class OddNet(nn.Module):
    def __init__(self): super().__init__(); self.blocks, self.head = nn.ModuleList(Odd() for _ in range(3)), nn.Linear(8, 1)
    def forward(self, x):
        log = []
        for block in [*self.blocks, self.blocks[0]]: x = block(x=x, log=log)
        return self.head(x)

class Writes(nn.Module):
    "Its blocks' inputs are written to: one's by itself, and one's afterwards"
    def __init__(self):
        super().__init__()
        def block(first): return nn.Sequential(first, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.first, self.blocks = nn.Linear(8, 8), nn.ModuleList(map(block, [nn.LeakyReLU(.5, True), nn.Identity(), nn.Identity()]))
    def forward(self, x):
        x = self.blocks[0](self.first(x)).float()
        x += self.blocks[1](x)
        return self.blocks[2](x).sum(1, keepdim=True)

def flat():
    layers = [m for _ in range(6) for m in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Dropout(.2))]
    return nn.Sequential(nn.Linear(8, 16), *layers, nn.Linear(16, 1))

LEARNERS = {'dropout': lambda **kw: language(lambda: LM(p=.3), lengths=(8, 8), **kw), 'flat': lambda **kw: make(flat, n=2, **kw),
            'odd': lambda **kw: make(OddNet, n=2, **kw), 'writes': lambda **kw: make(Writes, n=2, **kw),
            'resnet': lambda **kw: make(lambda: resnet18(num_classes=1), n=1, bs=8, shape=(3, 40, 40), lr=1e-4, **kw)}


@pytest.mark.parametrize('name', LEARNERS)
def test_recomputing_is_bit_equal(name, mode, device):
    def trained(**options):
        learn = LEARNERS[name](device=device).to_fp16(amp_mode=mode, autocast_kwargs=dict(cache_enabled=False), **options)
        with caught(): learn.fit(1)
        assert learn.amp_report().lean == options.get('lean', [])
        assert_no_leak(learn)
        return state(learn), [getattr(m, 'count', 0) for m in learn.model.modules()], torch.rand(1, device=device), random.random()
    assert_same(trained(lean=['recompute']), trained())


@pytest.mark.parametrize('plan', [dict(blocks=9), dict(pieces=4)])
def test_a_model_that_overwrites_the_batch(plan):
    def model(): return nn.Sequential(*(nn.Sequential(nn.LeakyReLU(.5, True), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, n)) for n in (8, 8, 1)))
    assert_same_step(*(first_gradients(make(model, n=1), Planned(check=False, **options)) for options in (plan, {})))


def test_a_block_with_a_hook_is_left_alone():
    learn = language(lengths=(8,)).to_bf16(lean='recompute')
    with outputs_of(learn.model.blocks[1].up) as inside, outputs_of(learn.model.blocks[2]) as on_it: learn.fit(1)
    assert (len(inside), len(on_it), learn.amp_report().plan) == (2, 2, '3 of 3 blocks recomputed')


@pytest.mark.parametrize('plan, most', [(dict(blocks=99), .45), (dict(pieces=8), .4), (dict(blocks=99, pieces=8), .35)])
def test_they_save_memory(plan, most, device):
    def peak(**plan):
        learn = language(lambda: LM(lambda m, h: h, depth=12), (128,)*2, 16, lambda p, y: p.square().mean(), device=device, opt_func=SGD)
        return peak_bytes(torch.device(device), lambda: learn.fit(1, cbs=Planned(**plan)))
    assert peak(**plan) < most*peak()


def contrastive(p, y): return F.cross_entropy((items := p.mean(1)) @ items.T/50, torch.arange(len(p), device=p.device).roll(1))

@pytest.mark.parametrize('loss', [None, contrastive])
@pytest.mark.parametrize('plan', [dict(pieces=3), dict(pieces=8, blocks=2, parts=['logits', 'weights'])])
@pytest.mark.filterwarnings('ignore:`lean` has found no use')
def test_micro_batches_give_the_whole_batchs_gradient(plan, loss, mode, device):
    learn = language(loss=loss, lengths=(8,), device=device)
    assert_same_step(first_gradients(learn, Planned(mode, **plan)), first_gradients(language(loss=loss, lengths=(8,), device=device).to_fp16(amp_mode=mode)))
    assert f"{plan['pieces']} micro-batches" in learn.amp_report().plan and learn.amp_report().check == 'safe'


def test_callbacks_see_one_batch():
    def events(**plan):
        seen = []
        def note(name): return lambda cb: seen.append((name, len(cb.x), len(cb.pred) if name != 'before_batch' else None))
        names = 'before_batch after_pred after_loss before_backward after_backward before_step after_step after_batch'.split()
        language(lengths=(8,)*4).fit(1, cbs=[Planned(**plan), GradientAccumulation(16), Callback(**{name: note(name) for name in names})])
        return seen
    assert events(pieces=4, blocks=2, parts=['logits']) == events()


class Mixes(nn.Linear):
    def forward(self, x): return super().forward(x + .02*self.training*x.mean(0))

class Counts(nn.Linear):
    def forward(self, x): return super().forward(x)/len(x)

class OwnMean(nn.Linear):
    def forward(self, x): return (super().forward(x)*(x[:, :1] > 0)).sum()/(x[:, :1] > 0).sum().clamp_min(1)

class Gated(nn.Linear):
    def __init__(self): super().__init__(8, 1); self.gate = nn.Parameter(torch.zeros(()))
    def forward(self, x): return super().forward(x + self.gate*x.mean(0))

class ContrastsInTraining(nn.Linear):
    def forward(self, x):
        z = F.normalize(super().forward(x))
        return F.cross_entropy(z @ z.T, torch.arange(len(x))) if self.training else z

class AddsToItsLoss(nn.Linear):
    def forward(self, x): return F.mse_loss(z := super().forward(x), x).add_(.001*z.std())

class Averages(nn.Linear):
    "Keeps a running average, through `.data`"
    def __init__(self, size): super().__init__(8, 8); self.register_buffer('mean', torch.ones(size, 8))
    def forward(self, x):
        y = super().forward(x)*self.mean.mean(0)
        self.mean.data.mul_(.5).add_(x.detach().mean(0))
        return y

def averaging(size): return nn.Sequential(*(nn.Sequential(Averages(size), nn.Tanh(), nn.Linear(8, n)) for n in (8, 8, 1)))

class MixesSometimes(nn.Linear):
    def __init__(self, draw): super().__init__(8, 1); self.draw = draw
    def forward(self, x): return super().forward(x + x.flip(0) if self.training and self.draw() < .01 else x)

def hooked():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    model[0].register_forward_hook(lambda m, x, y: None)
    return model

@pytest.mark.parametrize('model', [mlp, lambda: nn.Sequential(nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, 1)), hooked,
                                   lambda: Mixes(8, 1), lambda: Counts(8, 1), lambda: OwnMean(8, 1), Gated, lambda: ContrastsInTraining(8, 8),
                                   lambda: AddsToItsLoss(8, 8), lambda: averaging(1), lambda: averaging(4096),
                                   lambda: MixesSometimes(random.random), lambda: MixesSometimes(lambda: torch.rand(()))])
def test_a_model_that_couples_its_items_is_not_split(model):
    def trained(**plan):
        learn = make(model, n=2, loss=lambda p, y: (p - y).square().mean())
        learn.fit(1, cbs=Planned(**plan))
        assert learn.amp_report().plan == 'nothing'
        return state(learn)
    assert_same(trained(pieces=4), trained())


@pytest.mark.parametrize('size, plan', [(1, '3 of 3 blocks recomputed'), (4096, 'nothing')])
def test_a_write_through_data_is_made_once(size, plan):
    ours, theirs = (make(lambda: averaging(size), n=2).to_bf16(lean=lean) for lean in ('recompute', False))
    with caught():
        for learn in ours, theirs: learn.fit(1)
    assert_same(state(ours), state(theirs))
    assert ours.amp_report().plan == plan


def test_a_model_that_squeezes_gets_two_items():
    class Squeezes(nn.Linear):
        def forward(self, x): return super().forward(x).squeeze()
    learn = make(lambda: Squeezes(8, 1), n=1, target=torch.squeeze)
    learn.fit(1, cbs=Planned(pieces=16))
    assert learn.amp_report().plan == '8 micro-batches'


class OwnLoss(nn.Module):
    "A model of Transformers, which returns its loss, its logits and its cache"
    def __init__(self, kind, config):
        super().__init__()
        self.inner = kind.from_config(config)
        self.inner(input_ids=(x := torch.ones(1, 2).long()), labels=x, output_hidden_states=True)  # This leaves hooks in the model.
    def forward(self, x, y): return self.inner(input_ids=x, attention_mask=torch.ones_like(x), labels=y)

SMALL = dict(vocab_size=WORDS, hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=2, bos_token_id=0, eos_token_id=0, pad_token_id=0)
T = transformers
OWN_LOSS = {
    'gpt2': (T.AutoModelForCausalLM, T.GPT2Config(**SMALL, resid_pdrop=0., embd_pdrop=0., attn_pdrop=0.)),
    'gemma2': (T.AutoModelForCausalLM, T.Gemma2Config(**SMALL, num_key_value_heads=1, head_dim=16, use_cache=False)),
    'bert': (T.AutoModelForMaskedLM, T.BertConfig(**SMALL, hidden_dropout_prob=0., attention_probs_dropout_prob=0.)),
    't5': (T.AutoModelForSeq2SeqLM, T.T5Config(vocab_size=WORDS, d_model=32, d_ff=64, d_kv=16, num_layers=2, num_heads=2, dropout_rate=0., decoder_start_token_id=0))}

@pytest.mark.parametrize('name', OWN_LOSS)
@pytest.mark.parametrize('pieces', [1, 8])
def test_transformers_with_their_own_loss(name, pieces, silent):
    def new():
        set_seed(0)
        x, y = tokens(8, 12)
        learn = on_batches(OwnLoss(*OWN_LOSS[name]), [(x, y, y)], lambda out, y: out.loss)
        learn.dls._n_inp = 2
        return learn
    learn, deferred = new(), []
    ours = first_gradients(learn, Planned(parts=['logits'], blocks=99, pieces=pieces), at('after_loss', lambda learn: deferred.append(learn.pred.logits.value is None)))
    assert_same_step(ours, first_gradients(new().to_bf16()), .03)
    assert deferred == [True] and 'recomputed' in learn.amp_report().plan and ('8 micro' in learn.amp_report().plan) == (pieces > 1)


def test_a_recurrent_language_model(silent):
    def new():
        config = dict(emb_sz=16, n_hid=24, n_layers=2, pad_token=1, bidir=False,
                      output_p=.1, hidden_p=.1, input_p=.1, embed_p=.1, weight_p=.1, tie_weights=True, out_bias=True)
        return language(lambda: get_language_model(AWD_LSTM, WORDS, config), (8, 8), cbs=rnn_cbs(2., 1.))
    learn = new()
    assert_same_step(first_gradients(learn, Planned(parts=['logits'], blocks=99, pieces=4)), first_gradients(new().to_bf16()))
    assert 'micro' not in learn.amp_report().plan


@pytest.mark.parametrize('name', ['test_convnext', 'test_vit'])
def test_with_channels_last_mixup_and_a_module_in_fp32(name, silent):
    def new():
        set_seed(0)
        model, batch = timm.create_model(name, num_classes=4, **dict(img_size=32) if 'vit' in name else {}), (torch.randn(8, 3, 32, 32), torch.arange(8) % 4)
        return on_batches(model, [batch], CrossEntropyLossFlat(), cbs=[MixUp(), fastamp.ChannelsLast()])
    learn = new()
    assert_same_step(first_gradients(learn, Planned(blocks=99, pieces=2, keep_fp32='*.0.mlp')), first_gradients(new(), Planned(keep_fp32='*.0.mlp')))
    assert 'recomputed, 2 micro' in learn.amp_report().plan


def test_a_cancelled_batch_leaves_no_graph():
    "Transformers' cache and the graph hold each other"
    learn, held = language(lambda: T.AutoModelForCausalLM.from_config(OWN_LOSS['gpt2'][1]), (8,), loss=lambda out, y: out.logits.mean()).to_bf16(lean='recompute'), []
    learn.fit(1, cbs=[at('after_pred', lambda learn: held.append(weakref.ref(learn.pred.past_key_values.layers[0].keys))),
                      at('after_loss', throw(CancelBatchException), 20)])
    gc.collect()
    assert held[0]() is None
