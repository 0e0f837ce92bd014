"Count false alarms in both modes: on healthy architectures, in short fits of pretrained models, which it downloads, and in runs that overfit."
import argparse, sys, warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import timm
import torch
import torchvision
import transformers
from fastai.basics import DataLoaders, Learner, nn, set_seed
from sklearn.datasets import load_diabetes, load_digits, load_sample_images

from fastamp.utils.hardware import describe

TIMM = """resnet10t resnet26d resnext26ts seresnet18 ecaresnet26t res2net50_26w_4s resnest14d skresnet18 resnetv2_50 regnetx_002 regnety_002 regnetz_005
densenet121 dla34 dpn68 cspdarknet53 ese_vovnet19b_dw efficientnet_lite0 efficientnetv2_rw_t mixnet_s mobilenetv3_small_050 mobilenetv4_conv_small lcnet_050
fbnetc_100 ghostnet_050 rexnet_100 tinynet_e hardcorenas_a repvgg_a0 mobileone_s0 hgnetv2_b0 xception41 nf_regnet_b0 nf_resnet26 convnext_atto convnextv2_atto
inception_next_atto edgenext_xx_small poolformer_s12 poolformerv2_s12 convformer_s18 focalnet_tiny_srf fasternet_t0 starnet_s050 mobilevit_xxs mobilevitv2_050
efficientvit_b0 repvit_m0_9 pvt_v2_b0 xcit_nano_12_p16_224 mambaout_femto selecsls42b""".split()
TIMM_SIZED = """vit_tiny_patch16_224 deit3_small_patch16_224 cait_xxs24_224 pit_ti_224 eva02_tiny_patch14_224 vit_relpos_small_patch16_224 mixer_s16_224
resmlp_12_224 gmlp_ti16_224 swin_tiny_patch4_window7_224 convit_tiny coat_lite_tiny""".split()
TORCHVISION = """alexnet vgg11_bn squeezenet1_1 resnet18 resnet50 resnext50_32x4d densenet121 mobilenet_v2 mobilenet_v3_small shufflenet_v2_x0_5 mnasnet0_5
efficientnet_b0 regnet_y_400mf convnext_tiny swin_t""".split()
TRANSFORMERS = """bert roberta distilbert albert electra deberta-v2 mpnet modernbert roformer gpt2 gpt_neox opt bloom llama mistral qwen2 gemma phi falcon
mixtral""".split()
PRETRAINED_VISION = 'resnet18.a1_in1k resnet50.a1_in1k'.split()
SMALL = dict(hidden_size=128, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=4, head_dim=32, intermediate_size=256, vocab_size=1000, pad_token_id=0)


def photos(n, size):
    full = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)/127.5 - 1
    corners = torch.randint(0, 427 - 2*size, (n, 2))
    return nn.functional.avg_pool2d(torch.stack([full[i % 2, :, y:y + 2*size, x:x + 2*size] for i, (y, x) in enumerate(corners)]), 2)


def vision(create, bs, size=64): return create(num_classes=10), photos(bs, size), nn.CrossEntropyLoss()

def text(kind, bs):
    config = transformers.AutoConfig.for_model(kind, **{k: v for k, v in SMALL.items() if (kind, k) != ('falcon', 'head_dim')}, num_labels=10)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    return model, torch.randint(3, 1000, (bs, 48)), lambda out, y: nn.functional.cross_entropy(out.logits, y)


def architectures():
    found = {f'timm {n}': partial(vision, partial(timm.create_model, n)) for n in TIMM}
    for n in TIMM_SIZED:
        size = 56 if 'patch14' in n or 'swin' in n else 64
        found[f'timm {n}'] = partial(vision, partial(timm.create_model, n, img_size=size), size=size)
    found |= {f'torchvision {n}': partial(vision, partial(torchvision.models.get_model, n)) for n in TORCHVISION}
    return found | {f'transformers {n}': partial(text, n) for n in TRANSFORMERS}


def first_batch(build, bs, mode):
    "The reason for an alarm on one batch, if there is one"
    model, x, loss = build(bs)
    batches = [(x, torch.arange(bs) % 10)]
    return next((f.reason for f in Learner(DataLoaders(batches, batches), model, loss).check_amp(mode, verbose=False).findings), None)


def pretrained_vision(name, values=False, size=64):
    "Tell which photograph a crop is from, or with `values` its mean colour"
    x = photos(160, size)
    y, loss = (x.mean((2, 3)), nn.MSELoss()) if values else (torch.arange(160) % 2, nn.CrossEntropyLoss())
    return timm.create_model(name, pretrained=True, num_classes=3, **dict(img_size=size) if 'vit' in name else {}), x, y, loss

def pretrained_text(name, causal=False):
    "Passages of Python's manual: tell its first half from its second, or predict the next token"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(' '.join(' '.join(topics.values()).split())[:40_000], return_tensors='pt').input_ids[0]
    order = torch.randperm(160)
    x = tokens[:160*25].view(160, 25)[order]
    if causal: return transformers.AutoModelForCausalLM.from_pretrained(name), x[:, :-1], x[:, 1:], lambda out, y: nn.functional.cross_entropy(out.logits.mT, y)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, x, (order < 80).long(), lambda out, y: nn.functional.cross_entropy(out.logits, y)

def perceptron(inputs, outputs): return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs))
def standardized(values): return ((t := torch.tensor(values).float()) - t.mean(0))/(t.std(0) + 1e-9)
def digits(): return torch.tensor(load_digits().data[:48]).float()/8 - 1

OVERFIT = {
    'digits': lambda: (perceptron(64, 10), digits(), torch.tensor(load_digits().target[:48]), nn.CrossEntropyLoss()),
    'diabetes': lambda: (perceptron(10, 1), standardized(load_diabetes().data)[:48], standardized(load_diabetes().target)[:48, None], nn.MSELoss()),
    'diabetes, by absolute error': lambda: (*OVERFIT['diabetes']()[:3], nn.L1Loss()),
    'an autoencoder': lambda: (perceptron(64, 64), digits(), digits(), nn.MSELoss()),
    'a ResNet on random labels': lambda: (timm.create_model('resnet10t', num_classes=10), photos(48, 32), torch.randint(10, (48,)), nn.CrossEntropyLoss()),
    'a ResNet on random values': lambda: (timm.create_model('resnet10t', num_classes=2), photos(48, 32), torch.randn(48, 2), nn.MSELoss()),
    'BERT on random labels': lambda: (*(built := text('bert', 48))[:2], torch.randint(10, (48,)), built[2])}
PRETRAINED = {name: partial(pretrained_vision, name) for name in PRETRAINED_VISION}
PRETRAINED |= {'resnet18.a1_in1k, on values': partial(pretrained_vision, 'resnet18.a1_in1k', values=True),
               'distilbert': partial(pretrained_text, 'distilbert/distilbert-base-uncased'), 'distilgpt2': partial(pretrained_text, 'distilbert/distilgpt2', True)}


def whole_fit(build, epochs, lr, mode):
    "The first warning of a fit, if there is one. The last batch validates."
    model, x, y, loss = build()
    *train, valid = zip(x.split(16), y.split(16))
    learn = Learner(DataLoaders(train, [valid]), model, loss).to_fp16(amp_mode=mode)
    with warnings.catch_warnings(record=True) as said, learn.no_bar(), learn.no_logging():
        warnings.simplefilter('always')
        learn.fit_one_cycle(epochs, lr, wd=0)
    alarm = next((str(w.message) for w in said if 'fastamp' in str(w.message) or 'check' in str(w.message)), None)
    return alarm or (None if learn.amp_report().check == 'safe' else learn.amp_report().check)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--bs', type=int, default=8, help='for the architectures')
    parser.add_argument('--only', default='', help='a part of the name')
    parser.add_argument('--out', type=Path, help='also write the counts to this Markdown file')
    args, alarms, counts = parser.parse_args(), [], []
    warnings.simplefilter('ignore')
    transformers.logging.set_verbosity_error()
    groups = {'architectures': {name: partial(first_batch, build, args.bs) for name, build in architectures().items()},
              'fits of pretrained models': {f'pretrained {name}': partial(whole_fit, build, 3, 1e-4) for name, build in PRETRAINED.items()},
              'runs that overfit': {f'overfit {name}': partial(whole_fit, build, 150, 3e-3) for name, build in OVERFIT.items()}}
    for group, runs in groups.items():
        chosen = {name: run for name, run in runs.items() if args.only in name}
        for name, run in chosen.items():
            found = [f'{name}, {mode}: {reason}' for mode in ('bf16', 'fp16') if (reason := set_seed(0) or run(mode))]
            print('\n'.join(found) or f'{name}: safe', flush=True)
            alarms += found
        counts.append(f'{len(chosen)} {group}')
    versions = ', '.join(f'{p} {version(p)}' for p in ('torch', 'timm', 'torchvision', 'transformers'))
    summary = f"**{len(alarms)} false alarms** on {', '.join(counts[:2])} and {counts[2]}, each in both modes. {describe(torch.device('cpu'))} {versions}.\n"
    print(summary)
    if args.out: args.out.write_text(summary + ''.join(f'\n- {alarm}' for alarm in alarms))
    sys.exit(bool(alarms))


if __name__ == '__main__': main()
