import httpx
import pytest
from cli.router.cluster import has_ended, opening, until

pytestmark = pytest.mark.exhaustive  # Each starts a cluster of its own.


def still_generates(replica):
    before = replica.metric("generation_tokens_total")
    return until(lambda: replica.metric("generation_tokens_total") > before)


def ends_well(replica, name, lines):
    """The cancel finds only a request that is still in flight."""
    assert replica.client.post(f"/v1/requests/{name}/cancel").status_code == 200
    events = [line for line in lines if line.startswith("data:")]
    return events[-1] == "data: [DONE]" and '"cancelled"' in events[-2]


def healthy(cluster):
    return cluster.client.get("/readiness").json()["healthy_workers"]


def test_killing_a_replica_fails_only_its_streams_in_flight(own_cluster):
    cluster, first, second = own_cluster, opening(), opening()
    with (
        cluster.endless_stream(first) as (lost, victim),
        cluster.endless_stream(second, "kept") as (kept, survivor),
    ):
        with cluster.load([first, second, opening()]):
            still_generates(victim)
            victim.process.kill()
            with pytest.raises(httpx.TransportError):
                list(lost)
            until(lambda: healthy(cluster) == 1)
        assert ends_well(survivor, "kept", kept)

    # Killing the command itself leaves nothing behind either.
    cluster.process.kill()
    until(lambda: all(map(has_ended, cluster.children)))


def test_sigterm_fails_no_request_whether_to_one_replica_or_to_all(own_cluster):
    cluster, first, second = own_cluster, opening(), opening()
    with (
        cluster.endless_stream(first, "one") as (draining, leaver),
        cluster.endless_stream(second, "other") as (kept, stayer),
    ):
        with cluster.load([first, second, opening()]):
            leaver.process.terminate()
            until(lambda: healthy(cluster) == 1)
            still_generates(leaver)
            assert ends_well(leaver, "one", draining)
            until(lambda: has_ended(leaver.process))

        cluster.process.terminate()
        until(lambda: stayer.client.get("/health").status_code == 503)
        still_generates(stayer)
        assert ends_well(stayer, "other", kept)
    assert cluster.process.wait() == 0
    assert not any(child.is_running() for child in cluster.children)


def test_requests_for_a_frozen_replica_are_retried_on_another(own_cluster):
    cluster, first = own_cluster, opening()
    with cluster.endless_stream(first) as (lost, frozen), cluster.load([first, opening(), opening()]):
        frozen.process.suspend()
        with pytest.raises(httpx.TransportError):
            list(lost)
    assert "has not answered for 10 s" in cluster.log.read_text()
