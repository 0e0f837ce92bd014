"The models and batches of the benchmark. A GPU gets larger ones."
import timm
import torch
from torch import nn
from torchvision.models import efficientnet_b0, mobilenet_v2, resnet18, resnet50


class Encoder(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, width), nn.Linear(width, 10)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, heads, 4*width, batch_first=True), 4, enable_nested_tensor=False)
    def forward(self, tokens): return self.head(self.layers(self.embed(tokens)).mean(1))


def mlp(a, b): return nn.Sequential(nn.Linear(784, a), nn.ReLU(), nn.Linear(a, b), nn.ReLU(), nn.Linear(b, 10))


def held_out():
    "CPU workloads that no kernel choice was tuned on"
    def model(name, **options): return lambda: timm.create_model(name, num_classes=10, **options)
    torch.manual_seed(0)
    return {
        'DenseNet-121': (model('densenet121'), torch.randn(8, 3, 64, 64)),
        'RegNetY-400MF': (model('regnety_004'), torch.randn(16, 3, 96, 96)),
        'SE-ResNeXt-26': (model('seresnext26d_32x4d'), torch.randn(4, 3, 128, 128)),
        'GhostNet': (model('ghostnet_100'), torch.randn(8, 3, 224, 224)),
        'MobileViT-XXS': (model('mobilevit_xxs'), torch.randn(8, 3, 128, 128)),
        'Mixer-S': (model('mixer_s16_224', img_size=64, proj_drop_rate=.1), torch.randn(16, 3, 64, 64))}


def workloads(small):
    "For each name, a function that makes the model, and its input"
    torch.manual_seed(0)
    if small: return {
        'ResNet-18': (lambda: resnet18(num_classes=10), torch.randn(32, 3, 32, 32)),
        'MobileNetV2': (lambda: mobilenet_v2(num_classes=10), torch.randn(16, 3, 64, 64)),
        'EfficientNet-B0': (lambda: efficientnet_b0(num_classes=10), torch.randn(8, 3, 96, 96)),
        'Transformer': (lambda: Encoder(256, 4), torch.randint(1000, (16, 64))),
        'MLP': (lambda: mlp(200, 100), torch.randn(64, 784))}
    return {
        'ResNet-50': (lambda: resnet50(num_classes=10), torch.randn(64, 3, 224, 224)),
        'MobileNetV2': (lambda: mobilenet_v2(num_classes=10), torch.randn(64, 3, 224, 224)),
        'EfficientNet-B0': (lambda: efficientnet_b0(num_classes=10), torch.randn(64, 3, 224, 224)),
        'Transformer': (lambda: Encoder(768, 12), torch.randint(1000, (32, 256))),
        'MLP': (lambda: mlp(4096, 2048), torch.randn(1024, 784))}
