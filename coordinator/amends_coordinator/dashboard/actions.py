"""What the dashboard's buttons do. Each is the API's call of the same name."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.api.service import Service
from amends_coordinator.dashboard import forms
from amends_coordinator.dashboard.bulk import BulkRetry
from amends_coordinator.dashboard.rendering import link

_NO_OUTPUTS = pb.View(max_output_bytes=0)

# What a page says after an action. Its address holds only the key, so a link can put no words in.
NOTICES = {
    "retry": "Its waiting commands were sent again.",
    "wake": "Its waiting steps were asked again.",
    "resolve": "The outcome is recorded. It takes effect once the last command has expired.",
    "commit": "It is closed, and runs to its decision.",
    "abort": "It is aborting.",
    "too-late": "The abort came too late: it had already decided to commit.",
    "undecided": "The abort is recorded. The pivot's answer decides whether it can still happen.",
    "finished": "It had already finished, so nothing was sent.",
}
_AFTER_ABORT = {pb.DECISION_ABORT: "abort", pb.DECISION_COMMIT: "too-late"}


class Actions:
    def __init__(self, service: Service, bulk: BulkRetry) -> None:
        self._service = service
        self._bulk = bulk

    async def on_transaction(self, request: Request) -> Response:
        service, who = self._service, request.state.who
        form = await forms.read_form(request)
        id, step = request.query_params.get("id", ""), request.query_params.get("step", "")
        audit, override = forms.audit_of(form), "override_restored" in form
        notice = request.path_params["action"]
        match notice:
            case "retry":
                retry = api.RetryRequest(id=id, audit=audit, view=_NO_OUTPUTS)
                if (await service.retry(retry, who)).transaction.HasField("finish_time"):
                    notice = "finished"
            case "wake":
                await service.wake(api.WakeRequest(id=id), who)
            case "resolve":
                await service.resolve(forms.resolve_request(id, step, form), who)
            case "commit":
                await service.commit(
                    api.CommitRequest(id=id, audit=audit, override_restored=override), who
                )
            case "abort":
                abort = api.AbortRequest(id=id, audit=audit, override_restored=override)
                decision = (await service.abort(abort, who)).transaction.decision
                notice = _AFTER_ABORT.get(decision, "undecided")
            case _:
                raise HTTPException(404)
        return RedirectResponse(link("/transaction", id=id, notice=notice), 303)

    async def on_participant(self, request: Request) -> Response:
        name, who = request.query_params.get("name", ""), request.state.who
        audit = forms.audit_of(await forms.read_form(request))
        match request.path_params["action"]:
            case "pause":
                await self._service.pause(api.PauseRequest(participant=name, audit=audit), who)
            case "resume":
                await self._service.resume(api.ResumeRequest(participant=name, audit=audit), who)
            case _:
                raise HTTPException(404)
        return RedirectResponse("/", 303)

    async def retry_stuck(self, request: Request) -> Response:
        typed = {**forms.typed_filter(request.query_params), "state": "stuck"}
        audit = forms.audit_of(await forms.read_form(request))
        await self._bulk.start(forms.filter_of(typed), audit, request.state.who)
        return RedirectResponse(link("/search", **typed), 303)

    async def stop_retrying(self, request: Request) -> Response:
        self._bulk.stop(request.state.who)
        return RedirectResponse("/", 303)
