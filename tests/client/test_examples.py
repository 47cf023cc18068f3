"""The code that the client's reference and the FastAPI guide show."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

import httpx

from docs.examples.client import transfers
from docs.examples.fastapi import app as web


def test_the_reference_examples(coordinator, client, bank, id):
    assert transfers.send(coordinator.address, id, 25) == "Sent 24"
    assert bank.journal(id) == ["debit", "credit", "notify"]
    assert "not enough money" in transfers.send(coordinator.address, f"{id}-large", 500)

    amounts = {f"{id}-a": 1, f"{id}-b": 500}
    assert asyncio.run(transfers.send_all(coordinator.address, amounts)) == [True, False]

    assert transfers.send_net_of_fees(client, f"{id}-c", 10)
    assert not transfers.send_net_of_fees(client, f"{id}-d", 500)


@asynccontextmanager
async def web_client():
    transport = httpx.ASGITransport(web.app)
    async with (
        web.lifespan(web.app),
        httpx.AsyncClient(transport=transport, base_url="http://app") as http,
    ):
        yield http


def post(http, key, amount):
    return http.post("/transfers", json={"amount": amount}, headers={"Idempotency-Key": key})


def test_the_web_app_maps_each_outcome_to_a_status(coordinator, client, bank, id, monkeypatch):
    monkeypatch.setenv("AMENDS_COORDINATOR", coordinator.address)
    monkeypatch.setattr(web, "ANSWER_WITHIN", timedelta(seconds=60))

    async def scenario():
        async with web_client() as http:
            twice = await asyncio.gather(post(http, id, 5), post(http, id, 5))
            assert [response.json() for response in twice] == [{"state": "committed"}] * 2
            assert (await post(http, id, 6)).status_code == 409
            refused = await post(http, f"{id}-large", 500)
            assert (refused.status_code, refused.json()["code"]) == (422, "insufficient_funds")
            assert (await http.get("/transfers/nothing")).status_code == 404

            monkeypatch.setattr(web, "ANSWER_WITHIN", timedelta(0))
            accepted = await post(http, f"{id}-slow", 5)
            assert accepted.status_code == 202
            await asyncio.to_thread(client.wait, f"transfer-{id}-slow")
            assert (await http.get(accepted.headers["Location"])).status_code == 200

    asyncio.run(scenario())
    assert bank.journal(f"transfer-{id}") == ["debit", "credit"]


def test_the_web_app_asks_for_a_repeat_while_the_coordinator_is_down(dead_address, monkeypatch):
    monkeypatch.setenv("AMENDS_COORDINATOR", dead_address)

    async def scenario():
        async with web_client() as http:
            return await post(http, "key", 5)

    assert asyncio.run(scenario()).status_code == 503
