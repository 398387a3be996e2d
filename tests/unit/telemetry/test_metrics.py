from prometheus_client import Histogram

from tidings.telemetry import metrics


def test_observe_all_equals_observing_each_value():
    values, options = [3, 0, 1, 0.5, 1, 7], {"buckets": (1, 5), "registry": None}
    bulk_histogram, reference_histogram = (
        type(metrics.LATENCY)("h", "", **options),
        Histogram("h", "", **options),
    )
    bulk_histogram.observe_all(values)
    for value in values:
        reference_histogram.observe(value)
    samples = [
        [sample for sample in histogram.collect()[0].samples if sample.name != "h_created"]
        for histogram in (bulk_histogram, reference_histogram)
    ]
    assert samples[0] == samples[1]
