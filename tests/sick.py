"Learners and kernels with known faults"
from fastai.basics import CrossEntropyLossFlat
from helpers import *

from fastamp.cast.switch import Switch
from fastamp.utils.undo import Undo

WRONG = dict(nan=lambda y: y*torch.nan, zeros=lambda y: y*0, noise=lambda y: y.flip(0))


def loud(gain=1e5, model=mlp, **kwargs):
    "Its first layer's output is about `gain` times too large"
    learn = make(model, **kwargs)
    learn.model[0].weight.data *= gain
    return learn


@contextmanager
def broken_convolutions(wrong, backward=False):
    "Pose as a card whose 16-bit convolutions are wrong, or their weights' gradients"
    def forward(below, x, *args): return below(x, *args) if x.dtype is torch.float32 else WRONG[wrong](below(x, *args))
    def gradients(below, grad, *args):
        for_input, for_weight, for_bias = below(grad, *args)
        return for_input, for_weight if grad.dtype is torch.float32 else WRONG[wrong](for_weight), for_bias
    kernels = {('convolution_backward', 'ADInplaceOrView'): gradients} if backward else {('convolution', 'ADInplaceOrView'): forward}
    with Switch(kernels).on(Undo()): yield


def shuffled(**kwargs):
    "A classifier that draws on every random generator"
    set_seed(0)
    class Noisy(list):
        def __getitem__(self, i):
            x, y = super().__getitem__(i)
            return x + .01*(random.random() + np.random.rand()), y
    items = Noisy(zip(x := torch.randn(48, 3, 6, 6), (x.mean((1, 2, 3)) > 0).long()))
    model = cnn()[:-1].extend([nn.Dropout(), nn.Linear(128, 2)])
    return quiet(Learner(DataLoaders.from_dsets(items, items, bs=16, num_workers=0), model, CrossEntropyLossFlat(), **kwargs))
