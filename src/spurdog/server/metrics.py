"""Prometheus metrics, read from `LLM.stats()` at each scrape so that generating pays nothing for them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from spurdog import LLM


def make_registry(llm: LLM) -> CollectorRegistry:
    """One for each app: the global registry belongs to the program that mounts us."""
    registry = CollectorRegistry()
    registry.register(_Stats(llm))
    return registry


class _Stats(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats()
        for name, about, value in [
            ("requests_running", "Prompts that are being worked on.", stats.running),
            ("requests_waiting", "Prompts that are queued or preempted.", stats.waiting),
            ("kv_pages_used", "KV cache pages held by live requests.", stats.kv_pages_used),
            ("kv_pages_capacity", "KV cache pages in the pool.", stats.kv_pages_total),
        ]:
            yield GaugeMetricFamily(f"spurdog_{name}", about, value)
        for name, about, value in [
            ("generation_tokens_total", "Tokens generated.", stats.generated_tokens),
            ("prompt_tokens_total", "Prompt tokens, cached ones included.", stats.prompt_tokens),
            ("steps_total", "Steps of the engine.", stats.steps),
        ]:
            yield CounterMetricFamily(f"spurdog_{name}", about, value)
