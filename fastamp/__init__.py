"""Mixed precision for fastai. Importing this package gives `Learner` its methods.

The names here are public, and so are `precision`, `layout` and `demo`. The other submodules are internal.
"""
import sys as _sys

import fastai.callback.all as _callbacks

from .layout import ChannelsLast
from .precision import MixedPrecision
from .tools import batchsize, check as _check, context, export, fast, half, onnx as _onnx, report  # noqa: F401 (each adds a method to Learner)
from .tools.portable import check_amp, keep_fp32  # noqa: F401 (public, and left out of the star import)
from .utils.modes import AMPMode

__all__ = ['AMPMode', 'MixedPrecision', 'ChannelsLast']

# A later `from fastai.vision.all import *` must give these too. Each `all` takes them from `fastai.callback.all` when it is first imported.
for _name, _module in [*_sys.modules.items()]:
    if _module is _callbacks or _name.startswith('fastai.') and _name.endswith('.all') and hasattr(_module, 'MixedPrecision'):
        vars(_module).update(AMPMode=AMPMode, MixedPrecision=MixedPrecision, ChannelsLast=ChannelsLast)
