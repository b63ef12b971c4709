"""One worker, one fiber and a paged cache, with no model."""

from spurdog import PagedCache, SystemManager

with SystemManager(device="cpu") as manager:
    worker = manager.create_worker("cache-test")
    fiber = manager.create_fiber(worker)

    # A page is keys and values, for 16 tokens, of 4 heads, of size 64.
    with PagedCache(fiber, pages=8, page_shape=(2, 16, 4, 64), dtype="float16") as cache:
        pages = cache.take(3)
        for page in pages:
            worker.call(cache.write, page, page + 0.5).result()
            print(f"Page {page} holds {cache.read(page).max()}")
        cache.release(pages)
        print(f"{cache.free_pages} of {cache.total_pages} pages are free")
