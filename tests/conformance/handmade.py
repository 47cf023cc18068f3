"""A participant without the SDK, which is correct but for the flaws that it is given."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import count

import grpc

from amends.v1 import participant_pb2 as pb
from amends.v1 import participant_pb2_grpc
from amends.v1 import transaction_pb2 as tx

GOOD = '{"amount": 1}'
REFUSED = '{"amount": 1000000}'
PENDING = '{"amount": 1, "wait": true}'
RESPONSES = {
    "execute": pb.ExecuteResponse,
    "confirm": pb.ConfirmResponse,
    "compensate": pb.CompensateResponse,
}


class Wallet(participant_pb2_grpc.ParticipantServiceServicer):
    def __init__(self, *flaws, token=None, data_file=None):
        self.flaws = flaws
        self.token = token
        self.data_file = data_file
        self.balance = 10_000
        self.held = 0
        self.records = {}
        self.requests = []
        self._lock = threading.Lock()
        self._numbers = count()
        self._seen = set()
        self._move(0, 0)

    def observe(self):
        return self.balance, self.held

    @contextmanager
    def serving(self, credentials=None):
        with ThreadPoolExecutor(10) as threads:
            server = grpc.server(threads, options=[("grpc.so_reuseport", 0)])
            participant_pb2_grpc.add_ParticipantServiceServicer_to_server(self, server)
            if credentials:
                port = server.add_secure_port("127.0.0.1:0", credentials)
            else:
                port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            self.stop = lambda: server.stop(None).wait()
            try:
                yield f"127.0.0.1:{port}"
            finally:
                self.stop()

    def Execute(self, request, context):
        return self._unary("execute", request, context)

    def Confirm(self, request, context):
        return self._unary("confirm", request, context)

    def Compensate(self, request, context):
        return self._unary("compensate", request, context)

    def Batch(self, request, context):
        if "unary only" in self.flaws:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
        if "open batch" not in self.flaws:
            self._authenticate(context)
        commands = list(enumerate(request.commands))
        if "short batch" in self.flaws:
            commands = commands[:100]
        for position, (index, command) in enumerate(reversed(commands)):
            phase = command.WhichOneof("request")
            response = self._handle(phase, getattr(command, phase))
            index = position if "wrong indexes" in self.flaws else index
            yield pb.BatchResponse(replies=[pb.BatchReply(index=index, **{phase: response})])

    def Stream(self, requests, context):
        if "unary only" in self.flaws:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
        if "open stream" not in self.flaws:
            self._authenticate(context)
        indexes = count()
        for request in requests:
            indexes = count() if "counts afresh" in self.flaws else indexes
            response = pb.StreamResponse()
            for command in request.commands:
                phase = command.WhichOneof("request")
                answer = self._handle(phase, getattr(command, phase))
                response.replies.add(index=next(indexes), **{phase: answer})
            yield response

    def Forget(self, request, context):
        if "unary only" in self.flaws:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
        self._authenticate(context)
        keys = tuple(request.keys)
        with self._lock:
            for key in list(self.records):
                if key.startswith(keys) if "forgets by prefix" in self.flaws else key in keys:
                    del self.records[key]
        return pb.ForgetResponse()

    def _authenticate(self, context):
        presented = dict(context.invocation_metadata()).get("authorization")
        if self.token and presented != f"Bearer {self.token}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")

    def _unary(self, phase, request, context):
        self._authenticate(context)
        if "contended" in self.flaws and (phase, request.command.key) not in self._seen:
            self._seen.add((phase, request.command.key))
            return RESPONSES[phase](retry_later={})
        response = self._handle(phase, request)
        if "errors as statuses" in self.flaws and response.HasField("error"):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, response.error.code)
        return response

    def _handle(self, phase, request):
        self.requests.append(request)
        command = request.command
        with nullcontext() if "no lock" in self.flaws else self._lock:
            key = self._key(command)
            state, answer = self.records.get(key, (None, None))
            if code := self._error(phase, command, state):
                return RESPONSES[phase](error={"code": code, "message": "red: \x1b[31m"})
            return RESPONSES[phase](**getattr(self, f"_{phase}")(key, command, state, answer))

    def _key(self, command):
        if "keyed by step" in self.flaws:
            return f"{command.transaction_id}/{command.step}"
        return command.key[:36] if "short keys" in self.flaws else command.key

    def _error(self, phase, command, state):
        if command.participant != "wallet" and "any name" not in self.flaws:
            return "wrong_participant"
        if command.expire_time.seconds < time.time() and "no expiry" not in self.flaws:
            return "expired"
        if command.action != "debit" and (phase != "compensate" or state):
            return "unknown_action"
        return None

    def _execute(self, key, command, state, answer):
        if state in ("compensated", "tombstone"):
            return {"refused": {"code": "cancelled"}}
        if state in ("done", "confirmed") and "no dedup" in self.flaws:
            state = None
        if state in ("done", "refused", "confirmed"):
            if "done" in answer and "runs again in silence" in self.flaws:
                self._move(-1, 0)
            if "done" in answer and "loses the label" in self.flaws:
                return {"done": {**answer["done"], "label": ""}}
            return answer
        order = json.loads(command.payload.json)
        if order["amount"] > self.balance:
            if "keeps refused writes" in self.flaws:
                self._move(-1, 0)
            answer = {"refused": {"code": "insufficient_funds"}}
            is_final = command.kind in (tx.STEP_KIND_COMPENSABLE, tx.STEP_KIND_PIVOT)
            if not (is_final or "stores every refusal" in self.flaws):
                return {"error": {"code": "cannot_refuse"}}
            if "forgets refusals" not in self.flaws:
                self._store(key, "refused", answer)
            return answer
        if order.get("wait"):
            self._store(key, "pending", None)
            return {"pending": {}}
        self._move(-1, command.mode == tx.MODE_TCC)
        answer = {"done": {"label": "paid"}}
        if "no dedup" not in self.flaws:
            answer["done"]["output"] = {"json": str(next(self._numbers))}
        self._store(key, "done", answer)
        return answer

    def _confirm(self, key, command, state, answer):
        if state == "pending":
            return {"retry_later": {}}
        if state == "done" or (state == "confirmed" and "confirms twice" in self.flaws):
            self._move(0, -1)
            self._store(key, "confirmed", answer)
        is_confirmed = state in ("done", "confirmed") or "confirms anything" in self.flaws
        return {"confirmed": {}} if is_confirmed else {"conflict": {}}

    def _compensate(self, key, command, state, answer):
        if command.kind == tx.STEP_KIND_PIVOT and "undoes pivots" not in self.flaws:
            if state == "pending" and "guesses pivots" in self.flaws:
                return {"nothing_to_undo": {}}
            if state == "pending":
                return {"retry_later": {}}
            if state in ("done", "confirmed"):
                return {"too_late": {} if "bare too_late" in self.flaws else answer["done"]}
        if state == "confirmed" and "undoes confirmed" not in self.flaws:
            return {"conflict": {}}
        if state == "done" or (state == "compensated" and "undoes twice" in self.flaws):
            self._move(+1, -(command.mode == tx.MODE_TCC))
        if state in ("done", "pending", "compensated", "confirmed"):
            self._store(key, "compensated", None)
            return {"undone": {}}
        if state is None and "no tombstones" not in self.flaws:
            self._store(key, "tombstone", None)
        return {"nothing_to_undo": {}}

    def _store(self, key, state, answer):
        if "no lock" in self.flaws and state == "done":
            # Widens the gap between reading the record and writing it.
            time.sleep(0.05)
        self.records[key] = (state, answer)

    def _move(self, balance, held):
        self.balance += balance
        self.held += held
        if self.data_file:
            self.data_file.write_text(repr(self.observe()))
