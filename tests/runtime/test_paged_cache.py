import numpy as np
import pytest

from spurdog import CacheFullError, ClosedError, ConfigError, PagedCache, SystemManager


@pytest.fixture
def manager():
    with SystemManager(threads=1) as manager:
        yield manager


@pytest.fixture
def fiber(manager):
    return manager.create_fiber(manager.create_worker("cache"))


def test_pages_keep_their_own_values_in_the_devices_buffer(fiber):
    cache = PagedCache(fiber, pages=4, page_shape=(2, 3), dtype="float32")
    values = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    for page in cache.take(4):
        assert not cache.read(page).any()
        fiber.worker.call(cache.write, page, values[page]).result()
    cache.read(2)[...] = -1
    assert np.array_equal([cache.read(page) for page in range(4)], values)
    assert np.array_equal(cache.buffer.map().asarray(values.shape, values.dtype), values)


def test_taking_and_releasing_are_all_or_nothing(fiber):
    cache = PagedCache(fiber, pages=3, page_shape=(8,))
    first, second = cache.take(2)
    with pytest.raises(CacheFullError, match="2 pages were asked for but 1 of 3"):
        cache.take(2)
    for wrong in ([first, first], [first, 99], [first, -1]):
        with pytest.raises(ValueError):
            cache.release(wrong)
    assert cache.free_pages == 1
    cache.release([first])
    with pytest.raises(ValueError, match="not taken"):
        cache.read(first)
    assert {*cache.take(2), second} == {0, 1, 2}


def test_bad_sizes_and_use_after_the_end_are_refused(manager, fiber):
    for settings in ({"pages": 0}, {"page_shape": (4, -1)}, {"dtype": object}):
        with pytest.raises(ConfigError):
            PagedCache(fiber, **{"pages": 1, "page_shape": (4,), **settings})
    with PagedCache(fiber, pages=1, page_shape=(4,)) as closed:
        pass
    with pytest.raises(ClosedError, match="closed"):
        closed.take()
    cache = PagedCache(fiber, pages=1, page_shape=(4,))
    manager.shutdown()
    for use in (cache.take, lambda: PagedCache(fiber, pages=1, page_shape=(4,))):
        with pytest.raises(ClosedError, match="shut down"):
            use()
