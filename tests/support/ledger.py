import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import sqlalchemy as sa

from amends import Context, Done, Participant, Pending, Refuse
from amends.v1 import participant_pb2_grpc
from tests.support.waiting import wait_until


class Ledger(participant_pb2_grpc.ParticipantServiceServicer):
    """A real SDK participant that writes down each effect, behind a network that a test can break.

    It offers only the unary calls. Its actions are `work`, and `hold`, which has a confirm. A
    payload may hold `refuse`, `pending`, `label` or `output_bytes`.
    """

    def __init__(self, folder, name="ledger"):
        self.name = name
        self.address = "127.0.0.1:0"
        self.participant = _participant(name, f"sqlite:///{folder}/{name}.db")
        # (transaction id, phase, step), as they arrive.
        self.commands = []
        self._faults = {}
        self._server = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.participant.close()

    def start(self):
        self._threads = ThreadPoolExecutor(32)
        self._server = grpc.server(self._threads, options=[("grpc.so_reuseport", 0)])
        participant_pb2_grpc.add_ParticipantServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port(self.address)}"
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()
        self._threads.shutdown()

    def effects(self, transaction_id):
        """Such as ["do a", "undo a"], in the order in which they committed."""
        query = sa.text("SELECT effect FROM effects WHERE id = :id ORDER BY rowid")
        with self.participant.engine.connect() as connection:
            return list(connection.scalars(query, {"id": transaction_id}))

    def received(self, transaction_id):
        return [
            f"{phase} {step}" for id, phase, step in list(self.commands) if id == transaction_id
        ]

    def wait_for_effect(self, transaction_id, effect):
        wait_until(lambda: effect in self.effects(transaction_id), effect)

    def fail(self, transaction_id, phase, step):
        """Its commands fail before they reach the SDK, until the returned event is set."""
        return self._break(transaction_id, phase, step, "fail")

    def hold_reply(self, transaction_id, phase, step):
        """Its commands take effect, but get no reply until the returned event is set."""
        return self._break(transaction_id, phase, step, "hold")

    def Execute(self, request, context):
        return self._handle("execute", request, context)

    def Confirm(self, request, context):
        return self._handle("confirm", request, context)

    def Compensate(self, request, context):
        return self._handle("compensate", request, context)

    def _break(self, transaction_id, phase, step, how):
        mended = threading.Event()
        self._faults[transaction_id, phase, step] = how, mended
        return mended

    def _handle(self, phase, request, context):
        call = (request.command.transaction_id, phase, request.command.step)
        self.commands.append(call)
        how, mended = self._faults.get(call, (None, None))
        if how == "fail" and not mended.is_set():
            context.abort(grpc.StatusCode.INTERNAL, "the disk is on fire")
        response = self.participant.handle(request)
        while how == "hold" and context.is_active() and not mended.wait(0.01):
            pass
        return response


def _participant(name, url):
    participant = Participant(name, url)
    participant.create_tables()
    with participant.engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE IF NOT EXISTS effects (id TEXT, effect TEXT)"))

    def write(ctx, verb):
        values = {"id": ctx.transaction_id, "effect": f"{verb} {ctx.step}"}
        ctx.session.execute(sa.text("INSERT INTO effects VALUES (:id, :effect)"), values)

    def do(ctx: Context, options: dict | None):
        options = options or {}
        if options.get("refuse"):
            raise Refuse("sold out", code="sold_out")
        if options.get("pending"):
            return Pending("waiting", check_after=timedelta(days=1))
        write(ctx, "do")
        output = bytes(options["output_bytes"]) if "output_bytes" in options else ctx.key.encode()
        return Done(output, label=options.get("label", ""))

    def undo(ctx: Context, options: dict | None, output: bytes | None) -> None:
        write(ctx, "undo")

    def confirm(ctx: Context, options: dict | None, output: bytes | None) -> None:
        write(ctx, "confirm")

    participant.transactional("work")(do).compensate(undo)
    hold = participant.transactional("hold")(do)
    hold.compensate(undo)
    hold.confirm(confirm)
    return participant
