"""Semantic locks: rows that say "a transaction that has not ended is using this"."""

from collections.abc import Iterable
from functools import cache

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Exists,
    ScalarSelect,
    bindparam,
    case,
    exists,
    select,
)
from sqlalchemy.dialects import mysql, postgresql, sqlite

from amends._shared.limits import MAX_ID_CHARS
from amends._shared.text import UNPRINTABLE, one_line
from amends.participant.errors import CommandError
from amends.participant.tables import locks

_THIS_LOCK = locks.c.name == bindparam("this_name")
_OWNER = select(locks.c.uid, locks.c.transaction_id).where(_THIS_LOCK).with_for_update()
_DROP_HOLDER = locks.update().where(_THIS_LOCK).values(holders=locks.c.holders - 1)
_DELETE_UNHELD = locks.delete().where(_THIS_LOCK, locks.c.holders <= 0)


def is_locked(name: str | ColumnElement[str]) -> Exists:
    """An SQL condition: a transaction that has not ended holds this lock."""
    return exists().where(locks.c.name == name)


def lock_holder(name: str | ColumnElement[str]) -> ScalarSelect[str]:
    """An SQL value: the id of the transaction that holds this lock, or NULL."""
    return select(locks.c.transaction_id).where(locks.c.name == name).scalar_subquery()


def check_name(name: object) -> None:
    # MySQL ignores trailing spaces when it compares.
    if not (
        isinstance(name, str)
        and 0 < len(name) <= MAX_ID_CHARS
        and name == name.strip()
        and not UNPRINTABLE.search(name)
    ):
        raise CommandError(
            "bad_lock_name",
            f"A lock's name is 1 to {MAX_ID_CHARS} printable characters, with no space at an end.",
        )


def take(connection: Connection, name: str, key: str, transaction_id: str) -> str | None:
    """Add the step as a holder; or else give the id of the transaction that has the lock."""
    uid = key.rpartition(".")[0] or key
    values = {"name": name, "uid": uid, "transaction_id": one_line(transaction_id, MAX_ID_CHARS)}
    connection.execute(_upsert(connection.dialect.name), {**values, "holders": 1, "this_uid": uid})
    owner = connection.execute(_OWNER, {"this_name": name}).one()
    return None if owner.uid == uid else str(owner.transaction_id)


def release(connection: Connection, names: Iterable[str]) -> None:
    for name in sorted(names):
        connection.execute(_DROP_HOLDER, {"this_name": name})
        connection.execute(_DELETE_UNHELD, {"this_name": name})


@cache
def _upsert(dialect: str) -> Executable:
    holders = locks.c.holders + case((locks.c.uid == bindparam("this_uid"), 1), else_=0)
    if dialect in ("mysql", "mariadb"):
        return mysql.insert(locks).on_duplicate_key_update(holders=holders)
    insert = (sqlite if dialect == "sqlite" else postgresql).insert(locks)
    upsert: Executable = insert.on_conflict_do_update(
        index_elements=[locks.c.name], set_={"holders": holders}
    )
    return upsert
