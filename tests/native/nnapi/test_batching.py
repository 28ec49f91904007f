"""Computations that overlap become rows of one batch, as any other requests do."""

import numpy as np

from nndriver.server.settings import Settings
from tests.native.nnapi.documents import negation
from tests.support import native, nnapi
from tests.support.nnapi import call
from tests.support.service import eventually


@native.needs_compiler
def test_each_gets_its_own_row(reference, monkeypatch):
    x, y, sizes = np.zeros((12, 1, 4), np.float32), np.zeros((12, 1, 4), np.float32), {0}
    with nnapi.serving(reference, Settings(max_batch=4)), nnapi.App() as app:
        monkeypatch.setattr(reference.scheduler, "observer", lambda r, _: sizes.add(r.batch_size))
        compilation = app.compilation(negation([1, 4]))
        executions = [
            app.execution(compilation, [row], [result], setReusable=True)
            for row, result in zip(x, y, strict=True)
        ]

        def has_batched():
            x[...] = np.random.default_rng().normal(size=x.shape)
            with nnapi.App() as events:
                for event in [events.started(each) for each in executions]:
                    call("Event_wait", event)
            np.testing.assert_array_equal(y, -x)
            return max(sizes) > 1

        assert eventually(has_batched)
