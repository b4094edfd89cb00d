"""The router's counters and histograms read the same as prometheus_client's."""

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from limpet.router.telemetry.series import Counters, Histograms

RELEASED_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
NAMES = ["", "e0", 'a\\"b\nc é']


def text_of(metric):
    (registry := CollectorRegistry()).register(metric)
    lines = generate_latest(registry).decode().splitlines(keepends=True)
    return "".join(line for line in lines if "_created" not in line)


def test_counters():
    ours = Counters("retries", "Help.", "engine", "cause")
    theirs = Counter("limpet_retries", "Help.", ["engine", "cause"], registry=None)
    for name in NAMES * 2:
        ours.series[name, 503] += 1
        theirs.labels(name, 503).inc()
    assert "".join(ours.lines()) == text_of(theirs)


def test_histograms_with_a_label_and_without():
    for labels in (["engine"], []):
        ours = Histograms("wait", "Help.", *labels)
        theirs = Histogram(
            "limpet_wait_seconds", "Help.", labels, buckets=RELEASED_BUCKETS, registry=None
        )
        for name in NAMES if labels else [""]:
            for seconds in (0, *RELEASED_BUCKETS, 0.011, 601):
                ours.series[name].observe(seconds)
                (theirs.labels(name) if labels else theirs).observe(seconds)
        assert "".join(ours.lines()) == text_of(theirs)
