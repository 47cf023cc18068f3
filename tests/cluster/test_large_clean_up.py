from datetime import timedelta

import pytest

from benchmarks.filling import fill
from tests.cluster.nodes import Nodes, plan_of, traffic
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.postgres, pytest.mark.slow]

EXPIRED = 200_000

# Notes how many rows each DELETE takes.
_SPY = """
    CREATE TABLE batches (size int);
    CREATE FUNCTION note_batch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO batches (size) SELECT count(*) FROM gone;
        RETURN NULL;
    END $$;
    CREATE TRIGGER spy AFTER DELETE ON amends_transactions REFERENCING OLD TABLE AS gone
        FOR EACH STATEMENT EXECUTE FUNCTION note_batch()"""
_ROWS_READ = """
    SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables
    WHERE relname = 'amends_transactions'"""
_SESSIONS = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'amends'"""


@pytest.mark.timeout(1200)
def test_a_large_backlog_goes_in_small_indexed_batches_under_traffic(
    postgres, connect, ledger, tmp_path, id
):
    with (
        # The SDK's own server, which has Forget.
        ledger.participant.copy().start("127.0.0.1:0") as participant,
        Nodes(tmp_path, postgres.create_database(), participant) as nodes,
    ):
        pair = [nodes.start(), nodes.start()]
        assert connect(*pair).run(plan_of("a"), id=id).committed
        nodes.query(_SPY)
        fill(nodes.engine, [id], EXPIRED, age=timedelta(days=8))
        # How many sagas had committed when each tenth of the backlog was gone.
        marks = []
        with traffic(connect(*pair), callers=1) as committed:
            for tenth in range(1, 11):
                enough = f"SELECT FROM batches HAVING sum(size) >= {EXPIRED * tenth // 10}"
                wait_until(lambda enough=enough: nodes.query(enough), "clean-up", timeout=300)
                marks.append(len(committed))

        assert marks == sorted(set(marks))
        ((largest, total),) = nodes.query("SELECT max(size), sum(size) FROM batches")
        assert largest <= 500
        assert total == EXPIRED
        # A session reports its statistics when it ends.
        assert [node.stop() for node in pair] == [0, 0]
        wait_until(lambda: not nodes.query(_SESSIONS))
        # A scan for each batch would read some forty million.
        assert EXPIRED <= nodes.query(_ROWS_READ)[0][0] < 10 * (EXPIRED + len(committed))
        left = nodes.query("SELECT id FROM amends_transactions")
        assert {row.id for row in left} == {id, *committed}
