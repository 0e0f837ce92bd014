"The things compared. Each trains its own copy of a model with AdamW, on the same batches, and is timed by its data loader."
import logging, os, time

import lightning
import torch
import torch.nn.functional as F
from fastai.basics import DataLoaders, Learner, noop
from fastai.callback.all import ProgressCallback

from fastamp.utils.memory import peak_bytes
from fastamp.utils.hardware import synchronize
from fastamp.utils.tensors import floats

for part in 'pytorch', 'fabric': logging.getLogger(f'lightning.{part}').setLevel(logging.ERROR)
# Importing Lightning sets this. It would slow a check that fastai's loop makes at every batch.
os.environ.pop('PYTORCH_NVML_BASED_CUDA_CHECK', None)
LR, EPOCH = 1e-4, 1000


class Loader:
    "Hands out `n` batches, and times the steps after the first, with all of their loop. The device is synchronised only at the two ends."
    def __init__(self, x):
        # Fresh labels each time, so that no side's loss falls to where gradients vanish.
        self.x, self.labels, self.n, self.served = x, torch.randint(10, (EPOCH + 1, len(x)), device=x.device), EPOCH, 0
    def __len__(self): return self.n
    def __iter__(self):
        self.stamps = []
        for i in range(self.n):
            if i == 1: self.stamp()
            self.served += 1
            yield self.x, self.labels[self.served % len(self.labels)]
        self.stamp()
    def stamp(self): synchronize(self.x.device); self.stamps.append(time.perf_counter())


class Side:
    compiled = False
    def __init__(self, model, x): self.model, self.loader = model.to(x.device), Loader(x)

    def steps(self, n):
        self.loader.n = n
        self.fit()

    def put_off_checks(self): pass

    def step_seconds(self, n):
        "The mean time of `n` steps that follow one to warm up"
        self.steps(n + 1)
        start, end = self.loader.stamps[:2]
        return (end - start)/n

    def peak_bytes(self):
        "Of two steps that start with no gradients, since the CPU's allocator does not report freeing older ones"
        device = self.loader.x.device
        self.model.zero_grad()
        held = sum(t.nbytes for t in floats([[*self.model.parameters(), *self.model.buffers()], self.opt.state_dict()]) if t.device == device)
        return held + peak_bytes(device, lambda: self.steps(2))


class Fastai(Side):
    def __init__(self, model, x, prepare):
        super().__init__(model, x)
        dls = DataLoaders(self.loader, [])
        dls._device = x.device
        self.learn = Learner(dls, self.model, F.cross_entropy, lr=LR, wd=.01).remove_cb(ProgressCallback)
        self.learn.logger = noop
        prepare(self.learn)
        self.compiled = hasattr(self.learn, 'tuned') and self.learn.tuned.compile
    @property
    def opt(self): return self.learn.opt
    def fit(self): self.learn.fit(1)
    def put_off_checks(self):
        for checked in vars(self.learn).get('amp_state', {}).get('checks', {}).values(): checked['due']['train'] = 10**9


class ByHand(Side):
    "A plain loop over Lightning Fabric, channels-last and with fused AdamW"
    def __init__(self, model, x, precision, compiled=False):
        super().__init__(model.to(memory_format=torch.channels_last), x)
        self.fabric, self.compiled = lightning.Fabric(accelerator=x.device.type, devices=1, precision=precision), compiled
        self.forward, self.opt = self.fabric.setup(torch.compile(self.model) if compiled else self.model, torch.optim.AdamW(self.model.parameters(), LR, fused=True))
    def fit(self):
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            for x, y in self.loader:
                self.fabric.backward(F.cross_entropy(self.forward(x), y))
                self.opt.step(); self.opt.zero_grad()


class Lightning(Side):
    def __init__(self, model, x):
        super().__init__(model, x)
        opt = self.opt = torch.optim.AdamW(self.model.parameters(), LR)
        loader = self.loader
        class Module(lightning.LightningModule):
            def __init__(self): super().__init__(); self.net = model
            def training_step(self, batch): return F.cross_entropy(self.net(batch[0]), batch[1])
            def on_train_epoch_end(self): loader.stamp()  # Lightning stops at the loader's length, without running it out.
            def configure_optimizers(self): return opt
        self.module = Module()
    def fit(self):
        lightning.Trainer(accelerator=self.loader.x.device.type, devices=1, precision='bf16-mixed', max_epochs=1, barebones=True).fit(self.module, self.loader)
