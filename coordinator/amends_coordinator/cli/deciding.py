"""`amends abort` and `amends commit`."""

from collections.abc import Callable
from typing import Any

import click

from amends.client import Client, Decision, Transaction
from amends_coordinator.cli.exits import Exit
from amends_coordinator.cli.remote import audit_options, remote_command
from amends_coordinator.cli.reports import print_answer, trace_url_option
from amends_coordinator.cli.values import DURATION


def _decision_options(function: Callable[..., Exit]) -> Callable[..., Exit]:
    wait = click.option(
        "--wait",
        type=DURATION,
        default="5s",
        show_default=True,
        help="Wait this long for the final state.",
    )
    override = click.option(
        "--override-restored",
        is_flag=True,
        help="Decide a transaction that was undecided in a restored log.",
    )
    return click.argument("id")(audit_options()(wait(override(trace_url_option(function)))))


@remote_command(
    "abort",
    examples="""
    amends abort order-17 --note "The customer cancelled by phone"
    amends abort order-17 --wait 1m --json | jq -r .decision
    """,
)
@_decision_options
def abort(client: Client, as_json: bool, trace_url: str | None, **request: Any) -> Exit:
    """Ask for a transaction to be undone. Past its point of no return, that is too late.

    Exits with 0 if the decision is to abort, 3 if it is to commit, and 4 while the outcome of
    the pivot is unknown.
    """
    return _tell(client, client.abort(**request), Decision.ABORT, as_json, trace_url)


@remote_command("commit", examples='amends commit transfer-9 --note "Approved in ticket 412"')
@_decision_options
def commit(client: Client, as_json: bool, trace_url: str | None, **request: Any) -> Exit:
    """Close an open transaction with the steps that it has. A step under way can yet abort it.

    Exits with 0 if the decision is to commit, 3 if it is to abort, and 4 while there is none.
    """
    return _tell(client, client.commit(**request), Decision.COMMIT, as_json, trace_url)


def _tell(
    client: Client, answer: Transaction, wanted: Decision, as_json: bool, trace_url: str | None
) -> Exit:
    if answer.decision is wanted:
        code, remark = Exit.OK, ""
    elif answer.decision is Decision.UNDECIDED:
        code, remark = Exit.UNFINISHED, "The request is saved, but there is no decision yet."
    else:
        code, remark = Exit.OTHER_OUTCOME, f"Too late: the decision is to {answer.decision}."
    print_answer(client, answer, as_json, trace_url, remark)
    return code
