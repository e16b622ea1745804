"""A run whose ranks all report at once leaves room for the others."""

import asyncio

from gradaudit_auditor.ingest.turns import Turns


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
