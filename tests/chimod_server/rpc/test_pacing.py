import asyncio

from chimod_server.rpc.pacing import CALM_RUN, Line


def test_a_flood_is_taken_in_before_most_of_it_is_served_and_a_cancelled_call_holds_nobody_up():
    async def scenario():
        line, served, calls = Line(), [], []

        async def call(number):
            await line.pass_through()
            served.append(number)

        for number in range(600):  # as gRPC hands them over: one in each turn of the loop
            calls.append(asyncio.create_task(call(number)))
            await asyncio.sleep(0)
        assert len(served) == CALM_RUN - 1
        calls[len(served)].cancel()  # the one that is pausing
        await asyncio.gather(*calls, return_exceptions=True)
        assert served == [number for number in range(600) if number != CALM_RUN - 1]

    asyncio.run(scenario())
