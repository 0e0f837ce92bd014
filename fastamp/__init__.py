"""Mixed precision for fastai. Importing this package gives `Learner` its methods.

The names here are public, and so are `precision`, `layout` and `demo`. The other submodules are internal.
"""
from .core.modes import AMPMode
from .layout import ChannelsLast
from .precision import MixedPrecision
from .tools import batchsize, check, context, export, fast, report  # noqa: F401 (each adds a method to Learner)

__all__ = ['AMPMode', 'MixedPrecision', 'ChannelsLast']
