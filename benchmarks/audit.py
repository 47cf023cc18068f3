"""After each run, the databases must agree with what the callers were told."""

from collections import Counter

from sqlalchemy import Engine, text

from benchmarks.processes import BenchmarkError
from benchmarks.programs import accounts
from benchmarks.programs.load import Job, Tally

# The actions that credit an account.
_CREDITING = {"update", "output", "external", "reserve", "locked"}


class AuditError(BenchmarkError):
    pass


def create_accounts(engine: Engine) -> None:
    with engine.begin() as connection:
        connection.execute(
            text("CREATE TABLE accounts (id integer PRIMARY KEY, balance bigint, held bigint)")
        )
        connection.execute(
            text(
                "WITH RECURSIVE ids(id) AS "
                f"(SELECT 0 UNION ALL SELECT id + 1 FROM ids WHERE id < {accounts.ACCOUNTS - 1}) "
                "INSERT INTO accounts SELECT id, 0, 0 FROM ids"
            )
        )
        connection.execute(text("ANALYZE accounts"))


class Ledger:
    """What the databases should hold, worked out from the callers' tallies alone."""

    def __init__(self) -> None:
        self.committed = 0
        self.aborted = 0
        self.committed_steps = 0
        self._balances: Counter[int] = Counter()

    def add(self, job: Job, tally: Tally) -> None:
        aborted = set(tally.aborted)
        self.aborted += len(aborted)
        self.committed += tally.count - len(aborted)
        self.committed_steps += (tally.count - len(aborted)) * job.steps
        refused = {saga for saga in tally.sagas if job.refuses(saga)}
        # Only the wait for a lock may abort a saga that no step was told to refuse.
        if wrong := refused - aborted if job.action == "locked" else refused ^ aborted:
            raise AuditError(f"{len(wrong)} sagas had the wrong outcome, such as {min(wrong)}.")
        if job.action in _CREDITING:
            for saga in set(tally.sagas) - aborted:
                for step in range(job.steps):
                    entry = accounts.entry(saga, step)
                    self._balances[entry["account"]] += entry["amount"]

    def check_accounts(self, engine: Engine) -> None:
        with engine.connect() as connection:
            rows = connection.execute(text("SELECT id, balance, held FROM accounts")).all()
        if held := [row.id for row in rows if row.held]:
            raise AuditError(f"Account {held[0]} still has a reservation.")
        found = {row.id: row.balance for row in rows}
        if wrong := [id for id in range(accounts.ACCOUNTS) if found.get(id) != self._balances[id]]:
            raise AuditError(
                f"{len(wrong)} of the balances are wrong: account {wrong[0]} holds "
                f"{found.get(wrong[0])}, and should hold {self._balances[wrong[0]]}."
            )

    def check_log(self, finished: int) -> None:
        if finished != self.committed + self.aborted:
            raise AuditError(
                f"The log holds {finished} finished sagas, "
                f"but the callers counted {self.committed + self.aborted}."
            )
