"""Pages that come back from a store give the plain loop's tokens. The fake model checks every cell."""

import copy
import random

from engine.fakes import random_windows, reference

PROMPT = [token % 20 for token in range(3, 43)]


class Store:
    """Its `saved` outlives a rig, as a folder does. With `rng`, it is often busy and loses pages."""

    def __init__(self, saved, rng=None):
        self.saved, self.rng, self.loads, self.is_busy = saved, rng, 0, False

    def attach(self, rig):
        self.pools = [*rig.model.pools, rig.model.states]
        return rig

    def start(self, wake):
        self.wake = wake

    def has(self, pool, page_hash):
        return (pool, page_hash) in self.saved

    def load(self, pool, page_hash, page):
        if self.rng and self.rng.random() < 0.05:
            del self.saved[pool, page_hash]
        if is_whole := self.has(pool, page_hash):
            self.pools[pool][page] = copy.copy(self.saved[pool, page_hash])
            self.loads += 1
        return is_whole

    def save(self, pool, page_hash, page, index):
        self.saved.setdefault((pool, page_hash), copy.copy(self.pools[pool][page]))

    def flush(self):
        self.is_busy = False

    def close(self):
        pass


def restart(make_rig, old, store, **settings):
    rig = store.attach(make_rig(page_store=store, **settings))
    if old:
        old.close()
        rig.model._histories = old.model._histories
    return rig


def test_any_history_of_restarts_gives_the_plain_loops_tokens(make_rig, monkeypatch):
    monkeypatch.setattr("spurdog.engine.loop._PIECE_SECONDS", 0)
    loads = 0
    for seed in range(60):
        rng, saved, rig = random.Random(seed), {}, None
        size = rng.choice([1, 2, 4])
        settings = {"page_tokens": size, "pages": rng.choice([48, 200]) // size, **random_windows(rng, size)}
        stems = [[rng.randrange(3) for _ in range(24)] for _ in range(3)]
        for _ in range(3):
            store, requests = Store(saved, rng), []
            rig = restart(make_rig, rig, store, **settings)
            for _ in range(5):
                prompt, length = rng.choice(stems)[: rng.randint(8, 24)], rng.randint(1, 12)
                requests.append((rig.submit(prompt, max_tokens=length), prompt, length))
                store.is_busy = rng.random() < 0.3
                rig.step(rng.choice([0, 1, 3, 30]))
                if rng.random() < 0.2:
                    rng.choice(requests)[0].drop()
            rig.drain()
            for handle, prompt, length in requests:
                if not handle.is_dropped():
                    [output] = handle.read_all(0)
                    assert (output.generated_ids, output.generated_log_probs) == reference(prompt, length), (
                        seed
                    )
            stats, loads = rig.stats(), loads + store.loads
            assert (stats.running, stats.waiting, stats.kv_pages_used) == (0, 0, 0)
    assert loads > 1000


def test_what_a_busy_store_had_no_room_for_is_saved_at_the_close(make_rig):
    store = Store({})
    rig, store.is_busy = restart(make_rig, None, store), True
    with rig.submit(PROMPT, max_tokens=1):
        rig.drain()
    assert not store.saved
    rig = restart(make_rig, rig, Store(store.saved))
    handle = rig.submit(PROMPT, max_tokens=1)
    rig.drain()
    assert handle.read_all(0)[0].usage.cached_tokens == 36


def test_a_stream_goes_on_while_pages_come_back(make_rig, monkeypatch):
    monkeypatch.setattr("spurdog.engine.loop._PIECE_SECONDS", 0)
    rig = restart(make_rig, None, store := Store({}))
    with rig.submit(PROMPT, max_tokens=1):
        rig.drain()
    rig = restart(make_rig, rig, store := Store(store.saved))
    stream, resumed = rig.submit([1], max_tokens=20), rig.submit(PROMPT, max_tokens=1)
    rig.step(6)
    assert 0 < store.loads < 9 and rig.stats().waiting == 1 and not resumed.can_read()
    assert len(stream.read(0)[0].generated_ids) == 6
