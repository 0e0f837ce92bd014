"Real architectures and real weights. Deselect the downloads with `-m 'not pretrained'`."
import pytest
import timm
import torchvision
import transformers
from sklearn.datasets import load_sample_images
from helpers import *

SENTENCES = {'The house is small.': 'Das Haus ist klein.', 'I like to read books in the evening.': 'Ich lese abends gern Bücher.',
             'Where is the station?': 'Wo ist der Bahnhof?', 'We are cooking dinner.': 'Wir kochen das Abendessen.'}
pretrained = pytest.mark.pretrained


class Keywords(nn.Module):
    def __init__(self, net): super().__init__(); self.net = net
    def forward(self, batch): return self.net(**batch)


def photos(size, n=4):
    full = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)/127.5 - 1
    return torch.stack([full[i % 2, :, 40*i:40*i + size, 60*i:60*i + size] for i in range(n)])


def vision(net, size=64): return [(photos(size), torch.arange(4))], net, nn.CrossEntropyLoss()
def by_logits(net, inputs): return [(inputs, torch.arange(4) % 2)], Keywords(net), lambda out, y: nn.functional.cross_entropy(out.logits, y)
def vit(): return by_logits(transformers.ViTForImageClassification.from_pretrained('google/vit-base-patch16-224'), dict(pixel_values=photos(224)))
def distilbert(load):
    name = 'distilbert/distilbert-base-uncased'
    auto = transformers.AutoModelForSequenceClassification
    net = auto.from_pretrained(name) if load else auto.from_config(transformers.AutoConfig.from_pretrained(name))
    return by_logits(net, dict(transformers.AutoTokenizer.from_pretrained(name)(list(SENTENCES), padding=True, return_tensors='pt')))


@pytest.mark.parametrize('build', [
    pytest.param(lambda: vision(torchvision.models.resnet50()), id='resnet50'),
    pytest.param(lambda: vision(timm.create_model('resnet50')), id='resnet50, last BatchNorms at zero'),
    pytest.param(lambda: vision(torchvision.models.efficientnet_b0()), id='efficientnet'),
    pytest.param(lambda: vision(torchvision.models.convnext_tiny()), id='convnext'),
    pytest.param(lambda: vision(timm.create_model('convnext_tiny')), id='timm convnext'),
    pytest.param(lambda: vision(timm.create_model('cait_xxs24_224', img_size=64)), id='cait, with stacked LayerScale'),
    pytest.param(lambda: vision(torchvision.models.vit_b_32(image_size=64)), id='vit'),
    pytest.param(lambda: vision(timm.create_model('resnet50.a1_in1k', pretrained=True), 128), id='pretrained resnet50', marks=pretrained),
    pytest.param(vit, id='pretrained vit', marks=pretrained),
    pytest.param(lambda: distilbert(False), id='distilbert', marks=pretrained),
    pytest.param(lambda: distilbert(True), id='pretrained distilbert', marks=pretrained)])
def test_healthy_networks_raise_no_alarm(build, device):
    set_seed(0)
    batches, model, loss = build()
    learn = Learner(DataLoaders(batches, batches), model, loss)
    assert learn.check_amp('fp16') and learn.check_amp('bf16')


@pretrained
def test_flan_t5_fine_tunes_in_fp16(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained('google/flan-t5-small')
    batch = dict(tokenizer([f'translate English to German: {s}' for s in SENTENCES], text_target=list(SENTENCES.values()), padding=True, return_tensors='pt'))
    batch['labels'][batch['labels'] == tokenizer.pad_token_id] = -100
    def losses(prepare, epochs=1):
        set_seed(0)
        model, seen = Keywords(transformers.AutoModelForSeq2SeqLM.from_pretrained('google/flan-t5-small', dropout_rate=0.)), []
        batches = [(batch, batch['labels'])]
        learn = prepare(quiet(Learner(DataLoaders(batches, batches), model, lambda out, y: out.loss)))
        with caught() as warned: learn.fit(epochs, 3e-4, cbs=at('after_batch', lambda o: seen.append(o.loss.item())))
        return learn, seen, warned
    assert np.isnan(losses(lambda o: o.to_fp16(check=False))[1][0])
    exact = losses(lambda o: o)[1][0]
    learn, ours, warned = losses(lambda o: o.to_fp16(), 8)
    assert ours[0] == pytest.approx(exact, rel=.01) and ours[-1] < ours[0]/2 and len(warned) == 1
    dtypes = []
    for m in learn.model.modules():
        if isinstance(m, nn.Linear): m.register_forward_hook(lambda m, x, y: dtypes.append(y.dtype))
    learn.validate()
    assert dtypes.count(torch.float16) > .9*len(dtypes) and learn.amp_report().amp_mode == 'fp16'
