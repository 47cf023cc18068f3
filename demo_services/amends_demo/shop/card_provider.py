"""A mock card provider: the outside world, which knows nothing of Amends.

Like a real one it keeps one charge for each idempotency key, settles it later and reports that
by webhook. The card decides how: see `messages.Card`.
"""

import logging
import threading

from sqlalchemy import Engine, String, func, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from amends_demo.json_http import Json, JsonServer, post

NAME = "card-provider"
_SETTLES_AS = {"slow": "succeeded", "declined": "declined"}
_log = logging.getLogger(__name__)


class Base(DeclarativeBase):
    pass


class Charge(Base):
    __tablename__ = "card_charges"

    key: Mapped[str] = mapped_column(String(64), primary_key=True)
    cents: Mapped[int] = mapped_column(default=0)
    reference: Mapped[str] = mapped_column(String(255), default="")
    # processing, succeeded, declined or voided
    status: Mapped[str] = mapped_column(String(16))


def cents_in_status(database: Engine, status: str) -> int:
    with Session(database) as session:
        return session.scalar(select(func.sum(Charge.cents)).where(Charge.status == status)) or 0


class CardProvider:
    def __init__(
        self, database: Engine, webhook_url: str | None = None, settle_seconds: float = 1
    ) -> None:
        self._database = database
        self._webhook_url = webhook_url
        self._settle_seconds = settle_seconds
        self._turn = threading.Lock()

    def server(self, port: int = 0) -> JsonServer:
        routes = {"/charge": self.charge, "/withdraw": self.withdraw, "/void": self.void}
        return JsonServer(port, routes)

    def charge(self, request: Json) -> Json:
        key, card = request["key"], request["card"]
        with self._turn, Session(self._database) as session, session.begin():
            if known := session.get(Charge, key):
                return {"status": known.status}
            status = "succeeded" if card == "instant" else "processing"
            session.add(
                Charge(
                    key=key, cents=request["cents"], reference=request["reference"], status=status
                )
            )
        if card in _SETTLES_AS:
            timer = threading.Timer(self._settle_seconds, self.settle, [key, _SETTLES_AS[card]])
            timer.daemon = True
            timer.start()
        return {"status": status}

    def withdraw(self, request: Json) -> Json:
        return self._stop(request["key"], stoppable={"processing"})

    def void(self, request: Json) -> Json:
        return self._stop(request["key"], stoppable={"processing", "succeeded"})

    def settle(self, key: str, status: str, *, notify: bool = True) -> None:
        """The bank has answered."""
        with self._turn, Session(self._database) as session, session.begin():
            charge = session.get_one(Charge, key)
            if charge.status == "processing":
                charge.status = status
            event = {"reference": charge.reference}
        if notify and self._webhook_url:
            try:
                post(self._webhook_url, event)
            except OSError as error:
                _log.warning("The webhook for %s was lost: %s", key, error)

    def _stop(self, key: str, stoppable: set[str]) -> Json:
        with self._turn, Session(self._database) as session, session.begin():
            charge = session.get(Charge, key)
            if charge is None:
                # Keep the key, so that a charge that arrives late is turned down.
                charge = Charge(key=key, status="voided")
                session.add(charge)
            elif charge.status in stoppable:
                charge.status = "voided"
            return {"status": charge.status}
