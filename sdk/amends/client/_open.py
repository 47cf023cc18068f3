"""Open transactions: the caller adds steps as it reads their outputs, then commits."""

from datetime import timedelta
from time import monotonic
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack, overload

from amends.client._blocking import Shell, blocking, complete
from amends.client._calls import (
    ALL_OUTPUTS,
    call_and_follow,
    end_of,
    follow,
    require_finished,
    start_request,
)
from amends.client._cluster import Cluster
from amends.client._errors import (
    CallError,
    InvalidRequest,
    NoOutput,
    Overloaded,
    StillRunning,
    Unavailable,
    WrongState,
)
from amends.client._plans import Plan, StepOptions, build_step, step_name
from amends.client._results import DONE_STATES, Transaction, read_output
from amends.v1 import coordinator_pb2 as rpc
from amends.v1 import transaction_pb2 as pb

T = TypeVar("T")

_SETTLED_STATES = DONE_STATES | {pb.STEP_STATE_SKIPPED}
# A caller that was cancelled, or has waited long enough already, is not kept for the undo.
_HURRIED_ABORT = timedelta(seconds=1)


class AsyncOpenTransaction:
    """The `tx` of `async with client.open(...) as tx`. Leaving without `commit` aborts."""

    def __init__(
        self, cluster: Cluster, plan: Plan | pb.Plan, id: str | None, timeout: timedelta | None
    ) -> None:
        self._cluster = cluster
        self._start = start_request(plan, id)
        self._start.plan.open = True
        self._timeout = timeout
        self._names = {step_name(step) for step in self._start.plan.steps}
        # Steps that may take effect unasked: an earlier run's, and those whose call failed.
        self._unclaimed: list[str] = []
        self._labels: dict[str, str] = {}
        self._entered = False
        self._ended = False
        self.id = self._start.id
        # The answer to the commit or the abort, once there is one.
        self.result: Transaction | None = None

    async def __aenter__(self) -> Self:
        if self._entered:
            raise WrongState("This block has run. Call client.open() again to replay it.")
        self._entered = True
        found: pb.Transaction = await self._cluster.call("Start", self._start)
        if found.open and not found.HasField("failure"):
            self._unclaimed = [step.name for step in found.steps]
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._ended:
            return
        if error is None:
            result = await self.abort(note="The caller left its block without a commit.")
            if result.to_proto().decision == pb.DECISION_COMMIT:
                raise WrongState(
                    f"The block ended without commit(), but {self.id!r} had already committed, "
                    "so nothing was undone. A replay must take the same path as the first run."
                )
            return
        hurried = isinstance(error, Unavailable | StillRunning) or not isinstance(error, Exception)
        # Only the type: the message may hold a payload.
        note = f"The caller raised {type(error).__name__}."
        try:
            result = await self._abort(note, _HURRIED_ABORT if hurried else self._timeout)
        except CallError as failure:
            error.add_note(f"Aborting {self.id!r} failed, so its deadline will end it. {failure}")
            return
        decision = result.to_proto().decision
        if decision == pb.DECISION_UNDECIDED:
            error.add_note(f"{self.id!r} may still commit: the outcome of its pivot is unknown.")
        elif decision == pb.DECISION_COMMIT:
            too_late = f"{self.id!r} had already committed, so nothing was undone."
            if isinstance(error, Exception) and not isinstance(error, CallError):
                # The caller would take its own exception for proof of an abort.
                raise WrongState(f"The block raised, but {too_late}") from error
            error.add_note(too_late)

    @overload
    async def step(
        self,
        action: str,
        payload: object = ...,
        *,
        returns: type[T],
        **options: Unpack[StepOptions],
    ) -> T: ...
    @overload
    async def step(
        self,
        action: str,
        payload: object = ...,
        *,
        returns: Any = ...,
        **options: Unpack[StepOptions],
    ) -> Any: ...
    async def step(
        self,
        action: str,
        payload: object = None,
        *,
        returns: Any = Any,
        **options: Unpack[StepOptions],
    ) -> Any:
        """Run a step that can be undone, and return its output: None if `when` skipped it.

        Raises `Aborted` if it is refused, or if the transaction has aborted for another reason.
        """
        status = await self._add(build_step(pb.STEP_KIND_COMPENSABLE, action, payload, options))
        self._labels[status.name] = status.label
        return None if status.state == pb.STEP_STATE_SKIPPED else read_output(status, returns)

    async def pivot(
        self, action: str, payload: object = None, **options: Unpack[StepOptions]
    ) -> None:
        """Add the point of no return. It runs at `commit`, whose result holds its output."""
        await self._add(build_step(pb.STEP_KIND_PIVOT, action, payload, options))

    async def retriable(
        self, action: str, payload: object = None, **options: Unpack[StepOptions]
    ) -> None:
        """Add a step that runs after the decision to commit, until it succeeds."""
        await self._add(build_step(pb.STEP_KIND_RETRIABLE, action, payload, options))

    async def on_abort(
        self, action: str, payload: object = None, **options: Unpack[StepOptions]
    ) -> None:
        """Add a step that runs after the compensations of any abort from now on."""
        await self._add(build_step(pb.STEP_KIND_ON_ABORT, action, payload, options))

    def label(self, step: str) -> str:
        """The label that a step of this block answered with."""
        if step not in self._labels:
            raise NoOutput(f"No step {step!r} has run in this block.")
        return self._labels[step]

    async def commit(self) -> Transaction:
        """Return the committed transaction. Raises `Aborted` where it aborts after all."""
        self._require_entered()
        if forgotten := [name for name in self._unclaimed if name not in self._names]:
            raise WrongState(
                f"{self.id!r} has the step {forgotten[0]!r}, from an earlier run or a call that "
                "gave no result, and a commit would keep it too. Ask for that step again, or "
                "abort. To commit all the steps as they are, use client.commit()."
            )
        # Whatever comes of this call, leaving the block must not turn it into an abort.
        self._ended = True
        request = rpc.CommitRequest(id=self.id, view=ALL_OUTPUTS)
        message = await call_and_follow(self._cluster, "Commit", request, self._timeout)
        self.result = Transaction(message)
        self.result.raise_if_aborted()
        return require_finished(message)

    async def abort(self, *, note: str = "") -> Transaction:
        """Undo the steps. In a replay it may be too late: read `decision` in the answer."""
        self._require_entered()
        return await self._abort(note, self._timeout)

    async def _abort(self, note: str, timeout: timedelta | None) -> Transaction:
        self._ended = True
        request = rpc.AbortRequest(id=self.id, view=ALL_OUTPUTS, audit=rpc.Audit(note=note))
        self.result = Transaction(await call_and_follow(self._cluster, "Abort", request, timeout))
        return self.result

    async def _add(self, step: pb.Step) -> pb.StepStatus:
        self._require_entered()
        if self._ended:
            if self.result is not None:
                self.result.raise_if_aborted()
            raise WrongState(f"Transaction {self.id!r} takes no steps after its commit or abort.")
        name = step_name(step)
        if name in self._names:
            # The coordinator would take it for a replay, and run nothing.
            raise ValueError(
                f"This block already has a step named {name!r}. To run the same action twice, "
                f'pass name=, such as name="{name}-2".'
            )
        self._names.add(name)
        try:
            return await self._extend(step)
        except BaseException as error:
            # The caller may catch the error and ask for the same step again.
            self._names.discard(name)
            if not isinstance(error, InvalidRequest | WrongState | Overloaded):
                self._unclaimed.append(name)
            raise

    async def _extend(self, step: pb.Step) -> pb.StepStatus:
        until = end_of(self._timeout)
        request = rpc.ExtendRequest(id=self.id, steps=[step], view=ALL_OUTPUTS)
        while True:
            message: pb.Transaction = await self._cluster.call("Extend", request, until)
            if message.HasField("failure"):
                await self._meet_failure(until)
            elif step.kind != pb.STEP_KIND_COMPENSABLE or message.steps[0].state in _SETTLED_STATES:
                return message.steps[0]
            elif monotonic() >= until:
                raise StillRunning(Transaction(message))

    async def _meet_failure(self, until: float) -> None:
        """Raise `Aborted`, once the undo has ended if there is time.

        A failure is only a wish while a pivot is in doubt, as a replay may find. This returns
        where the transaction commits after all.
        """
        request = rpc.GetRequest(id=self.id, view=ALL_OUTPUTS)
        message = await self._cluster.call("Get", request, until)
        message = await follow(self._cluster, message, until)
        if message.decision == pb.DECISION_UNDECIDED:
            raise StillRunning(Transaction(message))
        if message.decision == pb.DECISION_ABORT:
            self._ended = True
            self.result = Transaction(message)
            self.result.raise_if_aborted()

    def _require_entered(self) -> None:
        if not self._entered:
            raise WrongState("An open transaction starts in `with client.open(...) as tx:`.")


class OpenTransaction(Shell[AsyncOpenTransaction]):
    """The `tx` of `with client.open(...) as tx`. Leaving without `commit` aborts."""

    def __init__(self, inner: AsyncOpenTransaction) -> None:
        self._inner = inner
        self.id = inner.id
        self.label = inner.label

    def __enter__(self) -> Self:
        complete(self._inner.__aenter__())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        complete(self._inner.__aexit__(kind, error, traceback))

    @property
    def result(self) -> Transaction | None:
        """The answer to the commit or the abort, once there is one."""
        return self._inner.result

    @overload
    def step(
        self,
        action: str,
        payload: object = ...,
        *,
        returns: type[T],
        **options: Unpack[StepOptions],
    ) -> T: ...
    @overload
    def step(
        self,
        action: str,
        payload: object = ...,
        *,
        returns: Any = ...,
        **options: Unpack[StepOptions],
    ) -> Any: ...
    def step(
        self,
        action: str,
        payload: object = None,
        *,
        returns: Any = Any,
        **options: Unpack[StepOptions],
    ) -> Any:
        """Run a step that can be undone, and return its output. A refusal raises `Aborted`."""
        return complete(self._inner.step(action, payload, returns=returns, **options))

    pivot = blocking(AsyncOpenTransaction.pivot)
    retriable = blocking(AsyncOpenTransaction.retriable)
    on_abort = blocking(AsyncOpenTransaction.on_abort)
    commit = blocking(AsyncOpenTransaction.commit)
    abort = blocking(AsyncOpenTransaction.abort)
