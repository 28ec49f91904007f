"""The worker's own histogram shows what the library's would."""

import prometheus_client as prometheus
import pytest

from nndriver.server.monitoring.histogram import Histogram


@pytest.mark.parametrize("labels", [{}, {"model": "a", "status": ""}])
@pytest.mark.parametrize("values", [[], [0, 0.001, 0.0011, 1, 1, 3, 1e9]])
def test_it_has_the_samples_of_the_librarys(labels, values):
    ours, theirs, bounds = (
        prometheus.CollectorRegistry(),
        prometheus.CollectorRegistry(),
        [1e-3, 1, 4],
    )
    series = Histogram(ours, "seconds", "", [*labels], bounds).labels(*labels.values())
    model = prometheus.Histogram("seconds", "", [*labels], registry=theirs, buckets=bounds)
    model = model.labels(**labels) if labels else model
    for value in values:
        series.observe(value)
        model.observe(value)
    (family,), (expected,) = ours.collect(), theirs.collect()
    assert family.samples == [x for x in expected.samples if x.name != "seconds_created"]
