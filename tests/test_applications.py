"fastai's applications and callbacks, with tiny models, in both modes"
import math
from functools import partial

import pandas as pd
import pytest
import transformers
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import (AWD_LSTM, BaseTokenizer, ColReader, TextBlock, awd_lstm_clas_config, awd_lstm_lm_config, language_model_learner,
                             text_classifier_learner)
from fastai.vision.all import (SGD, ActivationStats, CategoryBlock, CrossEntropyLossFlat, DataBlock, Flip, ImageBlock, MaskBlock, MixUp, OptimWrapper,
                               RandomSplitter, SaveModelCallback, TransformBlock, accuracy, ranger, unet_learner, vision_learner)
from fastai.vision.gan import GANLearner, basic_critic, basic_generator, generate_noise
from helpers import *
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock, ResNet

pytestmark = pytest.mark.usefixtures('silent')


def image(i): return np.random.RandomState(i).randint(0, 128, (32, 32, 3), np.uint8) + np.uint8(127*(i % 2))
def mask(i): return (image(i)[..., 0] > 127).astype(np.uint8)
def parity(i): return i % 2
def tiny_resnet(pretrained=False): return ResNet(BasicBlock, [1]*4)
def tiny_body(pretrained=False):
    return nn.Sequential(*[nn.Sequential(nn.Conv2d(i, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()) for i in (3, 8, 8)], nn.AdaptiveAvgPool2d(1))


def images(y_block=CategoryBlock, get_y=parity, x_block=ImageBlock, get_x=image, **kwargs):
    return DataBlock((x_block, y_block), get_x=get_x, get_y=get_y, splitter=RandomSplitter(.25, 0), **kwargs).dataloaders(range(64), bs=8, num_workers=0)


def texts(is_lm):
    df = pd.DataFrame(dict(text=['the good dog runs fast today', 'a bad cat sleeps all day']*32, label=[0, 1]*32))
    block = TextBlock.from_df('text', is_lm=is_lm, tok=BaseTokenizer(), n_workers=0, seq_len=8)
    blocks = dict(blocks=block) if is_lm else dict(blocks=(block, CategoryBlock), get_y=ColReader('label'))
    return DataBlock(get_x=ColReader('text'), splitter=RandomSplitter(.25, 0), **blocks).dataloaders(df, bs=8, seq_len=8, num_workers=0)


def table():
    df = pd.DataFrame(dict(user=np.arange(128) % 8, item=np.arange(128) % 5, x=np.random.randn(128)))
    return df.assign(rating=1. + df.user % 2*3, label=(df.x > 0).astype(str))


class Logits(Callback):
    def after_pred(self): self.learn.pred = self.pred.logits

def hugging_face():
    batches = [((y := torch.arange(8) % 2)[:, None]*10 + torch.randint(1, 10, (8, 6)), y) for _ in range(8)]
    config = transformers.DistilBertConfig(vocab_size=20, dim=16, n_layers=1, n_heads=2, hidden_dim=32, max_position_embeddings=8)
    return Learner(DataLoaders(batches, batches[:2]), transformers.DistilBertForSequenceClassification(config), CrossEntropyLossFlat(), cbs=Logits())


class Checkpointed(nn.Sequential):
    def forward(self, x): return self[2](checkpoint(self[1], self[0](x), use_reentrant=self.reentrant))

def checkpointed(reentrant):
    learn = make(lambda: Checkpointed(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Dropout(.1), nn.Linear(8, 8), nn.Sigmoid()), nn.Linear(8, 1)))
    learn.model.reentrant = reentrant
    return learn

def sparse():
    batches = [(x := torch.randint(0, 10, (16,)), x[:, None]/10) for _ in range(8)]
    return Learner(DataLoaders(batches, batches), nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.Linear(4, 1)), nn.MSELoss(), opt_func=SGD)


SMALL = dict(emb_sz=16, n_hid=16, n_layers=2)
LEARNERS = dict(
    unet=lambda: unet_learner(images(MaskBlock(['dark', 'light']), mask), tiny_body, pretrained=False),
    language_model=lambda: language_model_learner(texts(True), AWD_LSTM, config=awd_lstm_lm_config | SMALL, pretrained=False, drop_mult=.1),
    text_classifier=lambda: text_classifier_learner(texts(False), AWD_LSTM, config=awd_lstm_clas_config | SMALL, pretrained=False, drop_mult=.1),
    tabular=lambda: tabular_learner(TabularDataLoaders.from_df(table(), procs=[Categorify, Normalize], cat_names=['user'], cont_names=['x'], y_names='label', bs=16)),
    collab=lambda: collab_learner(CollabDataLoaders.from_df(table(), rating_name='rating', bs=16), n_factors=4, y_range=(0, 5)),
    collab_nn=lambda: collab_learner(CollabDataLoaders.from_df(table(), rating_name='rating', bs=16), use_nn=True, y_range=(0, 5)),
    mixup=lambda: vision_learner(images(), tiny_body, pretrained=False, cbs=MixUp(), lin_ftrs=[], ps=0., first_bn=False),
    hugging_face=hugging_face, sparse=sparse, checkpoint=partial(checkpointed, False), reentrant_checkpoint=partial(checkpointed, True),
    ranger=lambda: make(n=20, opt_func=ranger), torch_optimizer=lambda: make(opt_func=partial(OptimWrapper, opt=torch.optim.AdamW)))


def vector(model): return torch.cat([p.detach().flatten().float().cpu() for p in model.parameters()])


def build(name):
    set_seed(0)
    return quiet(LEARNERS[name]())


@pytest.mark.parametrize('name', [pytest.param(n, marks=[pytest.mark.real_gpu('sparse tensors')]*(n == 'sparse')) for n in LEARNERS])
def test_trains_like_fp32(name, mode, device):
    def first_and_last_loss(learn):
        learn.fit(5, 1e-2)
        return learn.recorder.losses[0], learn.recorder.losses[-1]
    untrained, exact = first_and_last_loss(build(name))
    learn = build(name).to_channels_last(amp_mode=mode)
    assert learn.check_amp(verbose=False)
    share = .05 if name == 'text_classifier' else .02    # Of what fp32 learned
    assert abs(first_and_last_loss(learn)[1] - exact) < share*(untrained - exact)
    report = learn.amp_report()
    assert (report.amp_mode, report.check) == (mode, 'safe') and report.skipped <= 2


@pytest.mark.parametrize('name', ['language_model', 'text_classifier', 'unet', 'tabular', 'hugging_face'])
def test_trials_leave_no_trace(name):
    def trained(try_things):
        learn = build(name).to_fp16(check=try_things)
        learn.fit(1)
        if try_things:
            with caught(), no_trace(learn): assert learn.check_amp(verbose=False) and learn.bs_find(max_memory=2**24) > 1
            with caught(): learn.to_fast('fp16', None, False, budget=.5, verbose=False).to_contiguous()
        learn.fit(1)
        return state(learn)
    assert_same(trained(True), trained(False))


def test_a_text_learner_saves_the_record():
    learn = build('language_model').to_fp16()
    learn.fit(1); learn.save('lm'); learn.export()
    assert build('language_model').load('lm').amp_state == learn.amp_state and learn.predict('the good', 2, no_bar=True).startswith('the good')


def test_vision_learner_and_its_tools(mode, device):
    set_seed(0)
    learn = quiet(vision_learner(images(batch_tfms=Flip()), tiny_resnet, pretrained=False, metrics=accuracy)).to_channels_last(amp_mode=mode)
    stats = ActivationStats(with_hist=True)
    learn.fine_tune(6, 3e-3, cbs=[SaveModelCallback(), stats])
    assert len(stats.stats) == 36 and all(math.isfinite(s['std']) for step in stats.stats for s in step)
    def predictions():
        set_seed(0)
        return torch.cat([learn.tta(n=2)[0], learn.predict(image(1))[2][None]])
    ours = predictions()
    learn.to_fp32()
    assert ours.dtype == torch.float32 and 0 < (ours - predictions()).abs().max() < .05


@pytest.mark.parametrize('kind', ['wgan', 'bce'])
def test_gan(kind, mode, device):
    def trained(prepare):
        set_seed(0)
        dls = images(ImageBlock, image, TransformBlock, partial(generate_noise, size=8))
        nets = basic_generator(32, 3, in_sz=8, n_features=4), basic_critic(32, 3, n_features=4)
        def bce(p, label): return nn.BCELoss()(p, torch.full_like(p, label))
        if kind == 'wgan': learn = GANLearner.wgan(dls, *nets)
        else: learn = GANLearner(dls, nets[0], nets[1].append(nn.Sigmoid()), lambda fake, *_: bce(fake, 1), lambda real, fake: bce(real, 1) + bce(fake, 0))
        learn.recorder.train_metrics, learn.recorder.valid_metrics = True, False
        start = vector(learn.model)
        prepare(quiet(learn)).fit(2, 2e-4)
        return torch.stack(learn.recorder.losses).float().as_subclass(torch.Tensor), vector(learn.model) - start
    def amp(learn):
        with no_trace(learn.to_fp16(amp_mode=mode, init_scale=256)): assert learn.check_amp(verbose=False)
        return learn
    (got, moved), (want, exact) = trained(amp), trained(noop)
    torch.testing.assert_close(got, want, rtol=.05, atol=.02)
    assert exact.abs().median() > 1e-4 and (moved - exact).norm() < .3*exact.norm()
