"""A run whose ranks all report at once leaves room for the others."""

import asyncio
import threading

from auditor.harness import PATIENCE, wait_for
from auditor.reports import Job, origin, undiagnosed
from auditor.test_failures import stored_findings
from gradaudit_auditor.ingest.turns import Turns
from gradaudit_auditor.store.writer import Store


def test_a_crowd_is_served_in_order_and_other_work_goes_on_meanwhile():
    served = []

    async def stream(turns, number):
        await turns.wait()
        served.append(number)

    async def storm():
        turns = Turns()
        streams = [asyncio.create_task(stream(turns, number)) for number in range(5000)]
        for _ in range(20):  # Another run's commit and query take some passes of the loop.
            await asyncio.sleep(0)
        assert 0 < len(served) < 1000
        assert turns.delay > 0
        streams.pop(3000).cancel()
        await asyncio.gather(*streams)
        assert turns.delay == 0

    asyncio.run(storm())
    assert served == [number for number in range(5000) if number != 3000]


def test_a_crowd_that_arrives_one_in_each_pass_is_taken_in_before_it_is_served(monkeypatch):
    monkeypatch.setattr("gradaudit_auditor.ingest.turns._FREE", 0)

    async def storm():
        turns, streams = Turns(), []
        for _ in range(200):
            streams.append(asyncio.create_task(turns.wait()))
            await asyncio.sleep(0)
        assert not any(each.done() for each in streams)
        await asyncio.gather(*streams)

    asyncio.run(storm())


def test_batches_that_wait_their_turn_are_all_stored_and_acknowledged(start, sqlite, monkeypatch):
    monkeypatch.setattr("gradaudit_auditor.ingest.turns._FREE", 0)
    auditor, job = start(sqlite), Job(24)
    streams = [auditor.stream(job.batch(rank, undiagnosed(3))) for rank in range(24)]
    for rank, stream in enumerate(streams):
        stream.send(job.batch(rank, origin(3)))
    assert [stream.finish()[-1].committed["nonfinite-3"] for stream in streams] == [2] * 24
    (incident,) = auditor.incidents()
    assert (incident["origin_ranks"], incident["diagnosing"]) == (list(range(24)), False)


def test_a_storm_is_written_in_parts_and_acknowledged_only_when_whole(start, db, monkeypatch):
    monkeypatch.setattr("gradaudit_auditor.ingest.auditor.FINDINGS_PER_COMMIT", 4)
    auditor, job, allowed = start(db), Job(), threading.Semaphore(0)
    write_ahead = Store.write_ahead

    def held_up(*arguments):
        allowed.acquire(timeout=PATIENCE)
        return write_ahead(*arguments)

    monkeypatch.setattr(Store, "write_ahead", held_up)
    stream, other = auditor.stream(job.batch(0, origin(1))), Job(run_id="other")
    stream.ack()
    bystander = auditor.stream(other.batch(0, origin(1)))
    bystander.ack()
    stream.send(job.batch(0, *(origin(10 * n, line=n) for n in range(1, 401))))
    wait_for(lambda: auditor.metric("findings_received_total") == 402)
    bystander.send(other.batch(0, origin(5, line=1)))
    wait_for(lambda: allowed.release() or len(auditor.incidents(run_id="other")) == 2)
    assert len(auditor.incidents(run_id="run")) == 1
    allowed.release(100)
    assert len(stream.ack().committed) == 400
    assert len(stored_findings(db)) == 403
