// The header's figures, from /metrics.

const PERIOD_MS = 1000;

function show(figures) {
  for (const id of ["rate", "running", "waiting", "cache"]) {
    document.getElementById(id).textContent = figures[id] ?? "–";
  }
}

function figuresOf(now, last) {
  const { series } = now;
  const tokens = series.generation_tokens_total - last?.series?.generation_tokens_total;
  const used = (100 * series.kv_pages_used) / series.kv_pages_capacity;
  return {
    // A restarted server counts from zero again.
    rate: last?.model === now.model && tokens >= 0 ? Math.round((1000 * tokens) / (now.time - last.time)) : null,
    running: series.requests_running,
    waiting: series.requests_waiting,
    cache: Number.isNaN(used) ? null : used > 0 && used < 1 ? "<1%" : `${Math.round(used)}%`,
  };
}

/**
 * Polls while the tab is visible and not `paused`, and returns a function that polls at once.
 * Calls `onChange` when the server may have restarted: it answers after a gap, has other models, or wants a key.
 */
export function watchLoad(client, { chosenModel, paused, onChange }) {
  let last = null;
  let polling = false;

  async function measure() {
    try {
      const models = await client.metrics();
      const model = chosenModel();
      // A model that isn't loaded yet has no series.
      return { model, series: models.get(model), names: [...models.keys()].join(), time: performance.now() };
    } catch (error) {
      if (error.status === 401) onChange();
      return null;
    }
  }

  async function poll() {
    if (polling) return;
    polling = true;
    const now = document.hidden || paused() ? null : await measure();
    show(now?.series ? figuresOf(now, last) : {});
    if (now && now.names !== last?.names) onChange();
    last = now;
    polling = false;
  }

  setInterval(poll, PERIOD_MS);
  document.addEventListener("visibilitychange", poll);
  return poll;
}
