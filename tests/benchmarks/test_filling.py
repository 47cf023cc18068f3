from datetime import timedelta

import pytest
from sqlalchemy import create_engine

from amends import Client, Participant, Refuse, Saga
from benchmarks.filling import fill
from tests.support.coordinator import Coordinator


def test_the_coordinator_reads_copies_as_transactions_of_their_own(new_database, tmp_path):
    service = Participant("shop", f"sqlite:///{tmp_path}/shop.db")

    @service.transactional("sell", read_only=True)
    def sell(ctx, in_stock: bool):
        if not in_stock:
            raise Refuse("sold out")

    service.create_tables()
    url = new_database()
    log = create_engine(url)
    with (
        service,
        service.start("127.0.0.1:0") as server,
        Coordinator(tmp_path, participants={"shop": server.address}, database=url) as coordinator,
        Client(coordinator.address) as client,
    ):
        sold = client.run(Saga("sale").step("shop.sell", True), id="sold")
        client.run(Saga("sale").step("shop.sell", False), id="refused")

        fill(log, ["sold", "refused"], 5, age=timedelta(days=1))
        fill(log, ["sold"], 2, age=timedelta(days=2), first=5)
        with pytest.raises(ValueError, match="must be in the log"):
            fill(log, ["sold", "missing"], 2, first=7)
        log.dispose()

        copies = [client.get(each.id) for each in client.list() if "-copy-" in each.id]
    by_number = sorted(copies, key=lambda copy: copy.id[-1])
    assert [copy.committed for copy in by_number] == [True, False, True, False, True, True, True]
    assert len({copy.uid for copy in copies}) == 7
    assert by_number[0].start_time == sold.start_time - timedelta(days=1)
    assert by_number[0].history == sold.history
