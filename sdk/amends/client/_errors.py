"""A `CallError` says that the call failed, and `Aborted` that the work did."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from amends.client._results import Transaction


class AmendsError(Exception):
    """The base of all that a client raises, apart from TypeError and ValueError."""


class CallError(AmendsError):
    """The call failed. That says nothing of how the transaction ends."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        # The coordinator's reason, such as "ID_REUSED"; empty where it gave none.
        self.reason = reason


class InvalidRequest(CallError):
    """The request was turned down, and nothing ran. Repeating it will not help."""


class InvalidPlan(InvalidRequest):
    """The plan, or an added step, was turned down."""


class IdReused(InvalidRequest):
    """The id belongs to another plan, or a step's name to other content."""


class NotFound(CallError):
    """There is no such transaction or step."""


class WrongState(CallError):
    """The transaction's state does not allow this."""


class NotAllowed(CallError):
    """The credentials are missing or wrong, or the call is for operators."""


class Overloaded(CallError):
    """The coordinator stayed full for as long as the call could wait. Nothing was started."""


class Unavailable(CallError):
    """No coordinator answered. The call may have taken effect: repeat it with the same id."""


class NoOutput(AmendsError, LookupError):
    """The step does not exist, or has no output to read."""


class _AboutTransaction(AmendsError):
    def __init__(self, transaction: "Transaction") -> None:
        super().__init__(transaction)
        self.transaction = transaction
        self.id = transaction.id
        self.state = transaction.state
        self.failure = transaction.failure
        self.last_error = transaction.last_error


class Aborted(_AboutTransaction):
    """The transaction was decided to abort. `failure` says why."""

    def __str__(self) -> str:
        return f"Transaction {self.id!r} aborted: {self.failure}"


class StillRunning(_AboutTransaction):
    """The wait ended first. The transaction goes on, and may yet commit."""

    def __str__(self) -> str:
        stuck = ", and stuck" if self.transaction.stuck else ""
        cause = self.transaction.held_up_by()
        return (
            f"Transaction {self.id!r} is still {self.state}{stuck}. "
            + (f"{cause.rstrip('.')}. " if cause else "")
            + "It goes on without the caller: wait for it again, or see `amends show`."
        )


class Undecided(_AboutTransaction):
    """`committed` or `aborted` was read before the decision."""

    def __str__(self) -> str:
        return (
            f"Transaction {self.id!r} has neither committed nor aborted yet. "
            "Use client.run() or client.wait() to wait for it, or read `decision`."
        )
