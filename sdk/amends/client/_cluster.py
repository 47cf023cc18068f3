"""Makes several nodes, any of which may fail, look like one that answers.

Every call of the contract is safe to repeat, so a call whose outcome is unknown is simply made
again, on the next node.
"""

import math
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from time import monotonic
from typing import Any

from grpc import StatusCode

from amends.client._errors import Overloaded, Unavailable
from amends.client._faults import Fault
from amends.client._results import FINAL_STATES
from amends.client._transports import Transport
from amends.v1.coordinator_pb2 import WatchRequest
from amends.v1.transaction_pb2 import Transaction

# A long wait is cut into calls of this length, so that a node that hangs is noticed.
LONGEST_WAIT_SECONDS = 20.0
# How long a node may take to answer, beyond the wait that it was asked for...
ANSWER_SECONDS = 10.0
# ...and beyond the caller's timeout.
OVERRUN_SECONDS = 5.0
# A client that has never reached a node most likely has the wrong address, and says so soon.
FIRST_CONTACT_SECONDS = 1.0
FIRST_BACKOFF_SECONDS = 0.02
LONGEST_BACKOFF_SECONDS = 1.0


@dataclass
class _Outage:
    """The failed attempts of one call, so far."""

    since: float
    give_up_at: float
    attempts: int = 0
    maybe_applied: bool = False


class Cluster:
    def __init__(self, transport: Transport, retry_seconds: float) -> None:
        self.transport = transport
        self._retry_seconds = retry_seconds
        # Calls stay with one node while it answers, since moving also moves transactions.
        self._address = transport.addresses[0]
        self._reached = False

    async def call(self, method: str, request: Any, until: float | None = None) -> Any:
        """The response; or its transaction, if it has one.

        With `until`, on the monotonic clock, the node is asked to wait, and failed attempts are
        repeated until then. A wait may end early: the caller looks at the answer, and calls again.
        """
        outage = None
        while True:
            address = self._address
            timeout = ANSWER_SECONDS
            if until is not None:
                left = max(until - monotonic(), 0.0)
                wait = min(left, LONGEST_WAIT_SECONDS)
                request.wait.seconds, request.wait.nanos = int(wait), int(wait % 1 * 1e9)
                timeout = min(wait + ANSWER_SECONDS, left + OVERRUN_SECONDS)
            try:
                response = await self.transport.ask(address, method, request, timeout)
            except Fault as fault:
                outage = outage or self._new_outage(until)
                await self._recover(fault, address, outage, getattr(request, "id", ""))
            else:
                self._reached = True
                return response

    async def watch(self, request: WatchRequest, until: float) -> AsyncGenerator[Transaction, None]:
        """Each version once, in order, up to the final state or to `until`."""
        outage, version = None, -1
        while version < 0 or monotonic() < until:
            address, heard = self._address, False
            left = until - monotonic()
            timeout = min(left, LONGEST_WAIT_SECONDS)
            if version < 0:
                timeout = max(timeout, OVERRUN_SECONDS)
            responses = self.transport.stream(address, "Watch", request, timeout)
            try:
                async with aclosing(responses):
                    async for response in responses:
                        self._reached, heard, outage = True, True, None
                        if response.transaction.version > version:
                            version = response.transaction.version
                            yield response.transaction
                        if response.transaction.state in FINAL_STATES:
                            return
                        if timeout > left:
                            # This stream would outlast `until`; the next one ends on time.
                            break
                    else:
                        raise Fault(StatusCode.UNAVAILABLE, "The stream ended early")
            except Fault as fault:
                ran_its_course = heard or (version >= 0 and timeout == left)
                if not (fault.code is StatusCode.DEADLINE_EXCEEDED and ran_its_course):
                    outage = outage or self._new_outage(until)
                    await self._recover(fault, address, outage, "")

    def _new_outage(self, until: float | None) -> _Outage:
        now = monotonic()
        if until is None or until == math.inf:
            until = now + self._retry_seconds
        return _Outage(now, until)

    async def _recover(self, fault: Fault, address: str, outage: _Outage, id: str) -> None:
        """Get ready for the next attempt, or raise what the caller should see."""
        addresses = self.transport.addresses
        self._reached |= not fault.never_sent
        if outage.maybe_applied and fault.reason == "UNKNOWN_PARTICIPANT":
            # The node that was lost may have known the participant, and have saved the call.
            raise self._last_word(fault, outage, id) from None
        if not (fault.node_lost or fault.overloaded):
            raise fault.error(address) from None
        outage.attempts += 1
        if fault.node_lost:
            outage.maybe_applied |= not fault.never_sent
            # Of the calls that fail together, only the first moves on.
            if self._address == address:
                self._address = addresses[(addresses.index(address) + 1) % len(addresses)]

        now = monotonic()
        rounds, within_round = divmod(outage.attempts, len(addresses))
        give_up_at = outage.give_up_at
        if not self._reached:
            give_up_at = min(give_up_at, outage.since + FIRST_CONTACT_SECONDS)
        # Finding that a node is down costs no time, so each gets its turn even in a hurry.
        if now >= give_up_at and (rounds or not fault.never_sent):
            raise self._last_word(fault, outage, id) from None
        if fault.overloaded or not within_round:
            backoff = min(FIRST_BACKOFF_SECONDS * 2 ** min(rounds, 10), LONGEST_BACKOFF_SECONDS)
            backoff *= random.uniform(0.5, 1)
            await self.transport.sleep(max(min(backoff, give_up_at - now), 0))

    def _last_word(self, fault: Fault, outage: _Outage, id: str) -> Overloaded | Unavailable:
        if fault.overloaded and not outage.maybe_applied:
            return Overloaded(fault.message, "OVERLOADED")
        where = ", ".join(self.transport.addresses)
        if not self._reached:
            advice = "Start one with `amends serve`, or check the address and the TLS settings."
        elif outage.maybe_applied and id:
            advice = f"The call may have taken effect: it is safe to repeat, with the id {id!r}."
        else:
            advice = "Check that `amends serve` is running there, then repeat the call."
        cause = fault.message.rpartition("last error: ")[2].rstrip(".")
        return Unavailable(
            f"No coordinator answers at {where}. {advice} Last error: {cause}.", fault.reason
        )
