"Check healthy architectures from timm, torchvision and transformers in both modes, and count the false alarms. It downloads nothing."
import argparse, sys, warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
from fastai.basics import DataLoaders, Learner, nn, set_seed
from sklearn.datasets import load_sample_images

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--bs', type=int, default=8)
    parser.add_argument('--only', default='', help='a part of the name')
    parser.add_argument('--out', type=Path, help='also write the count to this Markdown file')
    args, alarms, count = parser.parse_args(), [], 0
    warnings.simplefilter('ignore')
    transformers.logging.set_verbosity_error()
    for name, build in architectures().items():
        if args.only not in name: continue
        set_seed(0)
        model, x, loss = build(args.bs)
        batches = [(x, torch.arange(args.bs) % 10)]
        results = [Learner(DataLoaders(batches, batches), model, loss).check_amp(mode, verbose=False) for mode in ('bf16', 'fp16')]
        found = [f'{name}, {r.amp_mode}: {r.findings[0].reason}' for r in results if not r]
        print('\n'.join(found) or f'{name}: safe', flush=True)
        alarms, count = alarms + found, count + 1
    versions = ', '.join(f'{p} {version(p)}' for p in ('torch', 'timm', 'torchvision', 'transformers'))
    summary = f"**{len(alarms)} false alarms on {count} architectures**, each in both modes at a batch size of {args.bs}. {describe(x.device)} {versions}.\n"
    print(summary)
    if args.out: args.out.write_text(summary + ''.join(f'\n- {alarm}' for alarm in alarms))
    sys.exit(bool(alarms))


if __name__ == '__main__': main()
