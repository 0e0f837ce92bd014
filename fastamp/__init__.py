"Mixed precision for fastai. Importing this package patches `Learner`. Only the names here are public; the submodules are internal."
from . import batchsize, check, report, tune  # noqa: F401 (each patches Learner)
from .layout import ChannelsLast
from .modes import AMPMode
from .precision import MixedPrecision

__all__ = ['AMPMode', 'ChannelsLast', 'MixedPrecision']
