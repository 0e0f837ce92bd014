"Random sequences of what users do, and of what goes wrong"
from contextlib import suppress

from fastai.callback.all import CancelBatchException, CancelFitException, CancelStepException, GradientAccumulation
from helpers import *
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fastamp import *

MODES = st.sampled_from(['fp16', 'bf16'])
EVENTS = st.sampled_from('before_batch after_pred after_loss before_backward after_backward before_step after_step after_batch'.split())


class Session(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.learn, self.mode, self.saved = make(cnn, n=3, bs=4), 'fp32', False

    @rule(mode=st.sampled_from(['fp16', 'bf16', 'fp32']))
    def switch(self, mode): self.mode = mode; getattr(self.learn, f'to_{mode}')()

    @rule(last=st.booleans())
    def layout(self, last): self.learn.to_channels_last(use_amp=False) if last else self.learn.to_contiguous()

    @rule(mode=st.none() | MODES, accumulate=st.sampled_from([4, 8]))
    def fit(self, mode, accumulate):
        with caught(): seen = dtype_in_fit(self.learn, cbs=[GradientAccumulation(accumulate), *[MixedPrecision(mode or 'fp16')]*bool(mode)])
        assert seen == DTYPES[mode or self.mode]

    @rule(mode=MODES, event=EVENTS, order=st.sampled_from([0, 20]), batch=st.integers(0, 2),
          exception=st.sampled_from([KeyboardInterrupt, ValueError, CancelFitException, CancelBatchException, CancelStepException]))
    def interrupt(self, mode, event, order, batch, exception):
        with caught(), suppress(exception): self.learn.fit(1, cbs=[MixedPrecision(mode), at(event, throw(exception), order, batch)])

    @rule(mode=MODES, value=st.sampled_from([torch.nan, torch.inf]), batch=st.integers(0, 2), accumulate=st.sampled_from([4, 8]))
    def bad_batch(self, mode, value, batch, accumulate):
        def spoil_input(learn): learn.xb = (learn.x*value,)
        with caught(): self.learn.fit(1, cbs=[MixedPrecision(mode), GradientAccumulation(accumulate), at('before_batch', spoil_input, 0, batch)])
        assert np.isfinite(self.learn.final_record).all()

    @precondition(lambda self: self.learn.opt)
    @rule()
    def save(self): self.learn.save('m'); self.saved = True

    @precondition(lambda self: self.saved)
    @rule(with_opt=st.booleans())
    def load(self, with_opt): self.learn.load('m', with_opt=with_opt)

    @invariant()
    def healthy(self):
        assert_no_leak(self.learn)
        assert_finite(self.learn)
        assert all(p.grad is None or p.grad.abs().max() < 100 for p in self.learn.model.parameters())
        assert hasattr(self.learn, 'mixed_precision') == (self.mode != 'fp32')


TestSession = Session.TestCase
TestSession.settings = settings(max_examples=30, stateful_step_count=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
