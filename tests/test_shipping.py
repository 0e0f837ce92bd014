"`half_model`, `export_onnx`, and other exports of a model in 16 bits"
import json, os, sys
from pathlib import Path

import pandas as pd, pytest
import torch.nn.functional as F
from fastai.tabular.all import Categorify, FillMissing, TabularDataLoaders, tabular_learner
from fastai.vision.all import CategoryBlock, DataBlock, ImageBlock, MaskBlock, Normalize, Resize, aug_transforms, load_learner, resnet18, unet_learner, vision_learner
from helpers import *
from test_check import Attention, RMSNorm, around
from test_serving import Cancels, exportable, hot, inputs, repaired

onnx, onnxruntime = map(pytest.importorskip, ['onnx', 'onnxruntime'])  # The machine of `benchmarks/gpu.sh` may lack them.


def assert_near(actual, reference, share=.01):
    actual, reference = (torch.as_tensor(t).detach().as_subclass(torch.Tensor) for t in (actual, reference))
    assert actual.dtype is torch.float32 and actual.shape == reference.shape and (actual - reference).norm() < share*reference.norm()

def run_onnx(*tensors, path='export.onnx'):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {value.name: np.asarray(t) for value, t in zip(session.get_inputs(), tensors, strict=True)})[0]

def assert_half_the_size(learn):
    onnx.checker.check_model('export.onnx', full_check=True)
    assert os.path.getsize('export.onnx') < .56*4*sum(p.numel() for p in learn.model.parameters())


def test_half_model_carries_the_repair(device):
    learn = repaired(device=device)
    with no_trace(learn): half = learn.half_model()
    x = inputs(learn)
    assert [half[i].weight.dtype for i in (0, 2)] == [torch.float32, torch.float16] and list(half.state_dict()) == list(learn.model.state_dict())
    torch.save(half, 'half.pt')
    for model in half, copy.deepcopy(half), torch.load('half.pt', weights_only=False), torch.export.export(half, (x,)).module(): assert_near(model(x), learn.model(x))
    with torch.autocast(device, torch.bfloat16): in_autocast = half(x)
    assert_same(in_autocast, half(x))


def test_half_model_compiles_and_exports_strictly():
    learn = repaired()
    half, x = learn.half_model(), inputs(learn)
    for model in torch.compile(half, backend='aot_eager', fullgraph=True), torch.export.export(half, (x,), strict=True).module(), torch.jit.trace(half, x):
        assert_same(model(x), half(x))


class Recurrent(nn.LSTM):
    def forward(self, x): return super().forward(x[:, None])[0][:, 0]

class Functional(nn.Module):
    "Its `forward` uses its weights directly, and writes into a tensor"
    def __init__(self): super().__init__(); self.weight, self.position = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(1, 8))
    def forward(self, x): return torch.zeros_like(x).index_add_(0, torch.arange(len(x)), (F.linear(x, self.weight) + self.position).softmax(-1) @ self.weight.T)

class Island(nn.Linear):
    def forward(self, x):
        with torch.autocast('cpu', enabled=False): return super().forward(x.float()*1e6)/1e6

class Centred(nn.Module):
    "Its parameter is a statistic, which autocast never rounds"
    def __init__(self, name): super().__init__(); self.name = name; setattr(self, name, nn.Parameter(torch.full((1, 8), 2011.7)))
    def forward(self, x): return x.float() + 2011.7 - getattr(self, self.name)

class Bag(nn.EmbeddingBag):
    def forward(self, x): return super().forward(torch.arange(8).expand(len(x), 8), per_sample_weights=x.float())

def with_a_huge_weight():
    layer = nn.Linear(8, 8)
    layer.weight.data *= 1e6
    return nn.Sequential(Scale(1e-3), layer, nn.LayerNorm(8))

@pytest.mark.parametrize('layer', [
    lambda: Recurrent(8, 8), Functional, lambda: Island(8, 8), lambda: nn.TransformerEncoderLayer(8, 2, 16), lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), lambda: torch.jit.script(nn.Linear(8, 8)), lambda: nn.BatchNorm1d(8), nn.PReLU,
    lambda: nn.Sequential(Scale(1000), RMSNorm()), lambda: Attention(fill=lambda dtype: -1e9), lambda: torch.compile(nn.Linear(8, 8), backend='eager'),
    with_a_huge_weight, lambda: Centred('mean'), lambda: Centred('weight'), lambda: Bag(8, 8, mode='sum')])
@pytest.mark.parametrize('amp_mode', ['fp16', 'bf16'])
def test_half_model_of_any_layer(layer, amp_mode):
    set_seed(0)
    learn = around(layer())
    half, x = learn.half_model(amp_mode), inputs(learn)
    assert half[0].weight.dtype is DTYPES[amp_mode]
    assert_near(half(x), learn.model.eval()(x), .005 if amp_mode == 'fp16' else .04)


def test_half_model_in_the_middle_of_a_lean_fit():
    learn, found = make(lambda: nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1))).to_bf16(lean=True), []
    def look(o):
        with torch.no_grad(): found.append((o.half_model('fp16')(inputs(o)), copy.deepcopy(o.model)(inputs(o))))
    learn.fit(1, cbs=Callback(after_epoch=lambda cb: look(cb.learn)))
    assert_near(*found[0])


def test_half_model_that_returns_classes():
    class Classes(nn.Linear):
        def forward(self, x): return super().forward(x).argmax(1)
    learn = make(lambda: Classes(8, 3))
    assert_same(learn.half_model()(inputs(learn)), learn.model(inputs(learn)))


def test_half_model_of_an_export():
    learn, x = exportable(lambda: hot().model)
    learn.to_bf16(keep_fp32='2').fit(1)
    learn.export()
    served = quiet(load_learner('export.pkl'))
    assert [layer.weight.dtype for layer in served.half_model()[::2]] == [torch.bfloat16, torch.float32]
    with pytest.warns(UserWarning, match='never been checked in fp16'): served.half_model('fp16')
    assert_near(served.half_model('fp16', dl=[x])(x), learn.model(x))


def test_a_model_that_no_repair_makes_safe_is_refused():
    class Whole(nn.Linear):
        def forward(self, x): return F.layer_norm(super().forward(x*1e6), [8])[:, :1]
    learn = make(lambda: Whole(8, 8))
    for ship in learn.half_model, learn.export_onnx:
        with pytest.raises(FloatingPointError, match='serve it in fp32'): ship()
    assert not os.listdir()


@pytest.mark.parametrize('export', [lambda m, x: torch.export.export(m, (x,)), lambda m, x: torch.export.export(m, (x,), strict=True),
                                    lambda m, x: torch.onnx.export(m, (x,), 'a.onnx'), lambda m, x: torch.onnx.export(m, (x,), 'a.onnx', dynamo=False),
                                    lambda m, x: make().export_onnx()])
def test_an_export_inside_amp_ctx_is_refused(export):
    learn = repaired()
    with pytest.raises(Exception, match='half_model'), learn.amp_ctx(): export(learn.model.eval(), inputs(learn))
    assert not os.listdir()


def test_other_exports_are_right_inside_amp_ctx():
    learn, x = exportable(lambda: hot().model)
    outside = learn.to_fp16(keep_fp32='0').export_half(verbose=False), learn.half_model()(x)
    with learn.amp_ctx():
        assert learn.export_half(verbose=False) == outside[0]
        assert_same(learn.half_model()(x), outside[1])
        traced = torch.jit.trace(learn.model, x)
    assert_near(traced(x).float(), learn.model(x))


def images(target_block, get_y, **kwargs):
    set_seed(0)
    pixels = np.random.randint(256, size=(16, 40, 40, 3), dtype='uint8')
    block = DataBlock((ImageBlock, target_block), get_x=pixels.__getitem__, get_y=lambda i: get_y(pixels[i]), item_tfms=Resize(32), **kwargs)
    return block.dataloaders(range(16), bs=4, num_workers=0), pixels

def test_onnx_of_a_vision_learner(capsys):
    dls, pixels = images(CategoryBlock, lambda x: 'ab'[x[0, 0, 0] % 2], batch_tfms=[*aug_transforms(), Normalize.from_stats([.4, .5, .6], [.2, .3, .4])])
    learn = quiet(vision_learner(dls, resnet18, pretrained=False)).to_channels_last('bf16')
    learn.fit(1, 1e-5)
    learn.export_onnx()
    assert_half_the_size(learn)
    stored = {entry.key: json.loads(entry.value) for entry in onnx.load('export.onnx').metadata_props}
    (image,), (scores,) = stored['inputs'], stored['outputs']
    assert (image['shape'], scores['shape'], scores['activation'], scores['classes']) == (['batch', 3, 32, 32], ['batch', 2], 'softmax', ['a', 'b'])
    assert image['transforms'] == ['Resize to 32 × 32 (a crop of the centre)'] and 'then' not in image
    assert 'subtract the mean [0.4, 0.5, 0.6]' in capsys.readouterr().out and os.fsencode(sys.prefix) not in Path('export.onnx').read_bytes()
    for few in pixels[:1, :32, :32], pixels[:7, :32, :32]:  # A server that knows only the file
        x = ((few/image['divide_by'] - image['mean'])/image['std']).transpose(0, 3, 1, 2).astype(image['dtype'])
        assert_near(torch.from_numpy(run_onnx(x)).softmax(1), learn.to_fp32().get_preds(dl=dls.test_dl([*few], get_x=noop))[0])


def test_onnx_of_a_unet():
    dls, _ = images(MaskBlock(['a', 'b']), lambda x: x[..., 0] % 2)
    learn = quiet(unet_learner(dls, resnet18, pretrained=False, self_attention=True))
    learn.model(x := dls.one_batch()[0])  # Its hooks now hold activations.
    scores, = learn.export_onnx(verbose=False).outputs
    assert (scores['classes'], scores['axis']) == (['a', 'b'], 1)
    assert_half_the_size(learn)
    assert_near(run_onnx(x[:2]), learn.model.eval()(x[:2]))


@pytest.mark.parametrize('categorical', [['kind'], []])
def test_onnx_of_a_tabular_learner(categorical):
    set_seed(0)
    table = pd.DataFrame(dict(kind=np.random.choice(['x', 'y'], 200), age=np.random.rand(200)*90, pay=np.random.rand(200)*1e6))
    table['y'] = table.age/90 + (table.kind == 'x')
    if categorical: table.loc[::9, 'pay'] = np.nan
    dls = TabularDataLoaders.from_df(table, procs=[Categorify, FillMissing, Normalize], cat_names=[*categorical], cont_names=['age', 'pay'], y_names='y', bs=32)
    learn = quiet(tabular_learner(dls, y_range=(0, 2))).to_bf16()
    learn.fit(3)
    cats, conts = learn.export_onnx(verbose=False).inputs
    rows = table[:5].assign(pay_na=table.pay.isna()).fillna(conts.get('fill', {}))
    codes = np.array([[cats['categories'][name].index(row[name]) for name in cats.get('columns', [])] for _, row in rows.iterrows()], 'int64')
    values = ((rows[conts['columns']].to_numpy() - conts['mean'])/conts['std']).astype('float32')
    assert_near(run_onnx(codes, values), learn.to_fp32().get_preds(dl=dls.test_dl(table[:5]))[0])


def test_onnx_of_a_transformer_that_was_trained_in_bf16():
    from transformers import BertConfig, BertModel
    class Encoder(nn.Module):
        def __init__(self): super().__init__(); self.bert = BertModel(BertConfig(vocab_size=2000, hidden_size=128, num_hidden_layers=1, num_attention_heads=2))
        def forward(self, tokens): return self.bert(**tokens).pooler_output[:, :4].reshape(len(tokens['input_ids']), 4)
    def tokens(items, length): return dict(input_ids=torch.randint(2000, (items, length)), attention_mask=(torch.arange(length) < 6).long().repeat(items, 1))
    set_seed(0)
    batches = [(tokens(8, length), torch.randint(4, (8,))) for length in (9, 12)]
    learn = quiet(Learner(DataLoaders(batches, batches), Encoder(), nn.CrossEntropyLoss())).to_bf16()
    learn.model.bert.encoder.layer[0].output.dense.weight.data *= 2e5
    learn.fit(1, 1e-6)
    result = learn.export_onnx(verbose=False)
    assert not learn.amp_report().keep_fp32 and result.keep_fp32 == ['bert.encoder.layer.0.output.dense']
    assert [value['name'] for value in result.inputs] == ['input_ids', 'attention_mask']
    assert_near(run_onnx(*(x := tokens(5, 20)).values()), learn.model.eval()(x))


@pytest.mark.pretrained
def test_onnx_of_flan_t5s_encoder():
    from transformers import AutoTokenizer, T5EncoderModel
    class Encoder(nn.Module):
        def __init__(self): super().__init__(); self.t5 = T5EncoderModel.from_pretrained('google/flan-t5-small')
        def forward(self, tokens): return self.t5(**tokens)
    tokens = dict(AutoTokenizer.from_pretrained('google/flan-t5-small')(['The house is small.', 'We cook.'], padding=True, return_tensors='pt'))
    learn = Learner(DataLoaders([], []), Encoder(), nn.MSELoss())
    result = learn.export_onnx(dl=[(tokens,)], verbose=False)
    assert_half_the_size(learn)
    assert result.keep_fp32 and all(name.endswith('.wo') for name in result.keep_fp32) and result.outputs[0]['name'] == 'last_hidden_state'
    assert_near(run_onnx(*tokens.values()), learn.model(tokens).last_hidden_state, .002)


def test_onnx_keeps_more_layers_for_a_later_batch(device):
    learn = make(lambda: nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)), device=device)
    x = inputs(learn)
    with no_trace(learn): assert learn.export_onnx(dl=[x, x*1e6], verbose=False).keep_fp32 == ['0']
    assert_near(run_onnx(x.cpu()*1e6), learn.model(x*1e6).cpu())


def test_every_output_counts_and_a_small_layer_is_kept_if_that_helps():
    class Heads(nn.Module):
        def __init__(self): super().__init__(); self.wide, self.small = nn.Linear(8, 256), nn.Linear(8, 1)
        def forward(self, x): return *self.wide(x).chunk(4, 1), self.small(x) + 15
    learn = make(Heads, cbs=Callback(after_pred=lambda cb: setattr(cb.learn, 'pred', cb.pred[0]*2)))
    result = learn.export_onnx(tolerance=.002, verbose=False)
    assert result.keep_fp32 == ['small'] and len(result.outputs) == 5 and result.outputs[0]['changed_by_callback']


def test_near_ties_among_features_are_no_reason_to_refuse():
    learn, x = exportable(lambda: nn.Linear(8, 64))
    learn.model.weight.data[1::2] = learn.model.weight.data[::2]*1.0001
    learn.model.bias.data.zero_()
    assert learn.export_half(dl=[x], verbose=False).changed <= 1
    assert (load_learner('export.pkl').model(x).argmax(1) != learn.model(x).argmax(1)).sum() > 10


def test_onnx_writes_nothing_that_is_wrong(monkeypatch):
    class Branches(nn.Linear):
        def forward(self, x): return super().forward(x if x.sum() > 0 else -x)
    Path('export.onnx').write_text('old')
    with pytest.raises(FloatingPointError, match='nothing was written'): make(Cancels).export_onnx(tolerance=0, keep_fp32='a')
    with pytest.raises(RuntimeError, match='cannot export'): make(lambda: Branches(8, 1)).export_onnx()
    monkeypatch.setitem(sys.modules, 'onnxscript', None)
    with pytest.raises(ImportError, match='pip install onnx'): make().export_onnx()
    assert os.listdir() == ['export.onnx'] and Path('export.onnx').read_text() == 'old'
