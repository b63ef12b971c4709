"""However a request is left, it costs at most the step that was already under way."""

import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from spurdog import LLM, ClosedError, ConfigError, GenerationStatus, HandleDroppedError, SystemManager

LONG = {"max_tokens": 400, "ignore_eos": True, "seed": 1}
STEPS = 8


def assert_ended(llm, gate, steps=STEPS):
    stats = gate.drain(llm)
    assert stats.steps <= steps + 1
    assert (stats.drops, stats.kv_pages_used) == (1, 0)


def test_leaving_a_for_loop_ends_a_stream_that_is_still_referred_to(llm, gate):
    gate.allow(STEPS)
    stream = llm.stream("a", **LONG)
    for _ in stream:
        break
    assert_ended(llm, gate)
    assert list(stream) == []


def test_leaving_an_async_for_loop_ends_the_work_without_a_turn_of_the_loop(llm, gate):
    async def leave():
        stream = llm.stream_chat("a", **LONG)
        async for _ in stream:
            break
        assert_ended(llm, gate)

    gate.allow(STEPS)
    asyncio.run(leave())


async def consume(stream):
    async for _ in stream:
        pass


@pytest.mark.parametrize(
    "ask",
    [
        lambda llm: llm.agenerate(["a", "b"], **LONG),
        lambda llm: llm.achat("a", **LONG),
        lambda llm: consume(llm.stream("a", **LONG)),
    ],
    ids=["agenerate", "achat", "stream"],
)
def test_cancelling_the_task_ends_the_work(llm, gate, ask):
    async def cancel():
        task = asyncio.create_task(ask(llm))
        await asyncio.to_thread(gate.wait_until_held)
        task.cancel()
        await asyncio.wait([task])
        assert_ended(llm, gate)

    gate.allow(STEPS)
    asyncio.run(cancel())


@pytest.mark.parametrize(
    "ask",
    [
        lambda llm: llm.generate(["a", "b"], **LONG),
        lambda llm: llm.chat("a", **LONG),
        lambda llm: list(llm.stream("a", **LONG)),
    ],
    ids=["generate", "chat", "stream"],
)
def test_ctrl_c_ends_the_work_even_if_the_traceback_is_kept(llm, gate, ask):
    def interrupt():
        gate.wait_until_held()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell starts its background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        gate.allow(STEPS)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt) as kept:
            ask(llm)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_ended(llm, gate)
    assert kept.tb is not None


def test_losing_the_handle_ends_the_work(llm, gate):
    gate.allow(STEPS)
    handle = llm.submit("a", **LONG)
    gate.wait_until_held()
    del handle
    assert_ended(llm, gate)


def test_a_drop_in_prefill_wakes_the_reader_and_spares_the_rest_of_the_prompts(llm, gate):
    handle = llm.submit([[token] * 500 for token in range(8)], max_tokens=5)
    gate.wait_until_held()
    with pytest.raises(TimeoutError):
        handle.read(timeout=0)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(handle.read)
        handle.drop()
        with pytest.raises(HandleDroppedError, match="cannot be used after it is dropped"):
            blocked.result(60)
    assert handle.is_dropped() and handle.get_status() is GenerationStatus.DROPPED
    assert_ended(llm, gate, steps=0)


def test_a_request_dropped_in_the_queue_never_runs(llm, gate):
    neighbour = llm.submit("a", max_tokens=5, ignore_eos=True)
    gate.wait_until_held()
    with llm.submit("queued", **LONG) as handle:
        assert (handle.get_status(), neighbour.get_status()) == (
            GenerationStatus.QUEUED,
            GenerationStatus.RUNNING,
        )
        assert (llm.stats().running, llm.stats().waiting, llm.stats().kv_pages_used) == (1, 1, 1)
    stats = gate.drain(llm)
    assert (stats.prompt_tokens, stats.generated_tokens, stats.drops) == (1, 5, 1)


def test_stop_keeps_the_start_of_the_reply(llm, gate):
    gate.allow(STEPS)
    handle = llm.submit("a", **LONG)
    gate.wait_until_held()
    assert len(handle.back()[0].generated_ids) == 1 and handle.can_read()
    handle.stop()
    assert gate.drain(llm).steps == STEPS + 1
    output = handle.read()[0]
    assert (output.finish_reason, output.stop_reason) == ("length", "cancelled")
    assert output.generated_ids == llm.generate("a", **LONG | {"max_tokens": STEPS}).token_ids
    assert (handle.read(), handle.get_status()) == ({}, GenerationStatus.STOPPED)


def test_closing_reaches_the_readers_is_idempotent_and_leaves_no_thread(tiny_model, gate):
    before = set(threading.enumerate())
    with LLM(tiny_model, threads=1) as llm, ThreadPoolExecutor(1) as pool:
        handle = llm.submit("a", **LONG)
        gate.wait_until_held()
        pool.submit(llm.close)
        with pytest.raises(ClosedError):
            handle.read_all()
        gate.open()
    llm.close()
    assert handle.get_status() is GenerationStatus.FAILED
    assert set(threading.enumerate()) <= before
    with pytest.raises(ClosedError, match="closed"):
        llm.generate("a")


def test_a_model_lives_as_long_as_its_stream_and_no_longer(tiny_model):
    before = set(threading.enumerate())
    handle = LLM(tiny_model, threads=1).submit("a", **LONG)
    started = set(threading.enumerate()) - before
    gc.collect()
    assert len(handle.read_all()[0].generated_ids) == LONG["max_tokens"]
    del handle
    for thread in started:
        thread.join(60)
    assert started and not any(thread.is_alive() for thread in started)


def test_two_models_share_a_manager_and_take_turns_by_step(tiny_model, gate):
    options = LONG | {"max_tokens": 10}
    with SystemManager(threads=1) as manager:
        manager.create_worker("spurdog-engine")  # The engine's own thread takes no name from the user.
        with pytest.raises(ConfigError, match="threads is 2 but the manager has 1"):
            LLM(tiny_model, manager=manager, threads=2)
        one, other = (LLM(tiny_model, manager=manager, threads=n, speculate="off") for n in (None, 1))
        handles = [llm.submit("a", **options) for llm in (one, other)]
        gate.open()
        assert handles[0].read_all() == handles[1].read_all()
        first, second = gate.executors[:2]
        # After the first two, the order depends on how long each step took.
        assert first is not second and gate.executors.count(first) == gate.executors.count(second) == 10
        one.close()
        assert other.generate("a", **options).token_ids == handles[0].read_all()[0].generated_ids
    for use in (lambda: other.generate("a"), lambda: LLM(tiny_model, manager=manager)):
        with pytest.raises(ClosedError):
            use()
