"""Prometheus metrics, read from `LLM.stats()` at each scrape so that generating pays nothing for them."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from spurdog.server.http.registry import ModelRegistry

# Each metric's name, its field of `Stats`, and its help.
_GAUGES = (
    ("requests_running", "running", "Prompts that are being worked on."),
    ("requests_waiting", "waiting", "Prompts that are queued or preempted."),
    ("kv_pages_used", "kv_pages_used", "KV cache pages held by live requests."),
    ("kv_pages_capacity", "kv_pages_total", "KV cache pages in the pool."),
)
_COUNTERS = (
    ("generation_tokens_total", "generated_tokens", "Tokens generated."),
    ("prompt_tokens_total", "prompt_tokens", "Prompt tokens, cached ones included."),
    ("prefix_hit_tokens_total", "cached_tokens", "Prompt tokens that came from the prefix cache."),
    ("steps_total", "steps", "Steps of the engine."),
    ("preemptions_total", "preemptions", "Times that a prompt gave up its pages to another."),
    ("drops_total", "drops", "Requests dropped before their end."),
    ("drafted_tokens_total", "drafted_tokens", "Draft tokens proposed by speculative decoding."),
    ("accepted_drafts_total", "accepted_drafts", "Draft tokens that were accepted."),
)
_HISTOGRAMS = (
    ("queue_time_seconds", "queue_time", "From a prompt's admission to its first step."),
    ("time_to_first_token_seconds", "time_to_first_token", "From a request's admission to its first token."),
    ("token_gap_seconds", "token_gaps", "Inter-token latency, from one step to the next."),
)


def make_registry(models: ModelRegistry) -> CollectorRegistry:
    """One for each app: the global registry belongs to the program that mounts us."""
    registry = CollectorRegistry()
    registry.register(_StatsCollector(models))
    return registry


class _StatsCollector(Collector):
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        models = [([llm.name], llm.stats()) for llm, _ in self._models.loaded()]
        for kind, metrics in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, field, about in metrics:
                family = kind(f"spurdog_{name}", about, labels=["model"])
                for labels, stats in models:
                    family.add_metric(labels, getattr(stats, field))
                yield family
        for name, field, about in _HISTOGRAMS:
            histograms = HistogramMetricFamily(f"spurdog_{name}", about, labels=["model"])
            for labels, stats in models:
                times = getattr(stats, field)
                buckets = zip([*map(str, times.bounds), "+Inf"], accumulate(times.counts), strict=True)
                histograms.add_metric(labels, list(buckets), times.total)
            yield histograms
