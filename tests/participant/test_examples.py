import asyncio
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from amends._shared.channels import PARTICIPANT_CHANNEL
from amends._shared.security import bearer
from amends.v1.participant_pb2_grpc import ParticipantServiceStub
from tests.participant.rig import LONG, compensate, confirm, execute, outcome
from tests.support.certificates import Authority
from tests.support.waiting import free_port, wait_until

EXAMPLES = Path(__file__).parents[2] / "docs/examples/participant"
DEBIT = {"participant": "wallet", "action": "debit", "payload": {"account": "a", "cents": 30}}
PAY_OUT = {**DEBIT, "action": "pay_out"}


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.setenv("WALLET_DATABASE", f"sqlite:///{tmp_path}/wallet.db")
    monkeypatch.setenv("WALLET_ADDRESS", f"127.0.0.1:{free_port()}")
    monkeypatch.syspath_prepend(EXAMPLES)
    module = importlib.import_module("wallet")
    module.create_tables()
    with Session(module.wallet.engine) as session, session.begin():
        session.add(module.Account(name="a", cents=100))
    with module.wallet:
        yield module
    for name in ("wallet", "own_server"):
        sys.modules.pop(name, None)


def scalar(sql):
    engine = create_engine(os.environ["WALLET_DATABASE"])
    with engine.connect() as connection:
        value = connection.scalar(text(sql))
    engine.dispose()
    return value


def test_the_wallet_debits_locks_and_refunds(example):
    wallet = example.wallet
    assert wallet.handle(execute("a.0", **DEBIT)).done.output.json == "70"
    with Session(wallet.engine) as session:
        assert example.settled_accounts(session) == []
    wallet.handle(compensate("a.0", **DEBIT))
    with Session(wallet.engine) as session:
        assert [account.cents for account in example.settled_accounts(session)] == [100]


def test_the_wallet_pays_out_and_recalls(example):
    assert outcome(example.wallet.handle(execute("a.1", **PAY_OUT))) == "done"
    assert (example.bank.sent, scalar("SELECT count(*) FROM payouts")) == ({"a.1": 30}, 1)
    assert outcome(example.wallet.handle(compensate("a.1", **PAY_OUT))) == "undone"
    assert (example.bank.sent, scalar("SELECT count(*) FROM payouts")) == ({}, 0)


def test_the_wallet_on_a_sync_server_with_tls_and_a_token(example, tmp_path):
    own_server, authority = importlib.import_module("own_server"), Authority(tmp_path)
    address = os.environ["WALLET_ADDRESS"]
    server = own_server.serve(address, authority.server_tls().credentials(), "s3cret")
    with grpc.secure_channel(address, authority.channel_credentials()) as channel:
        response = ParticipantServiceStub(channel).Execute(
            execute(**DEBIT), metadata=bearer("s3cret")
        )
    own_server.stop(server)
    assert outcome(response) == "done"


def test_the_wallet_on_an_aio_server(example):
    own_server, address = importlib.import_module("own_server"), os.environ["WALLET_ADDRESS"]

    async def main():
        stopping = asyncio.Event()
        serving = asyncio.create_task(own_server.serve_until(stopping, address))
        async with grpc.aio.insecure_channel(address, PARTICIPANT_CHANNEL) as channel:
            stub = ParticipantServiceStub(channel)
            response = await stub.Execute(execute(**DEBIT), wait_for_ready=True, timeout=LONG)
        stopping.set()
        await serving
        return response

    assert outcome(asyncio.run(main())) == "done"


def test_the_wallet_in_gunicorn_s_workers(example, tmp_path):
    log = tmp_path / "log"
    command = [sys.executable, "-m", "gunicorn", "-c", EXAMPLES / "gunicorn.conf.py"]
    options = ["--bind", f"unix:{tmp_path}/web", "wsgiref.simple_server:demo_app"]
    env = {**os.environ, "PYTHONPATH": str(EXAMPLES), "HOME": str(tmp_path)}
    with (
        open(log, "wb") as file,
        subprocess.Popen([*command, *options], cwd=tmp_path, env=env, stderr=file) as gunicorn,
    ):
        try:
            wait_until(lambda: log.read_text().count("Serving the wallet") == 2, "both workers")
            # Each new connection may reach either worker.
            for request in [execute(**DEBIT), confirm(**DEBIT)] * 4:
                address = os.environ["WALLET_ADDRESS"]
                with grpc.insecure_channel(address, PARTICIPANT_CHANNEL) as channel:
                    method = type(request).__name__.removesuffix("Request")
                    response = getattr(ParticipantServiceStub(channel), method)(request)
                assert outcome(response) in ("done", "confirmed")
        finally:
            gunicorn.send_signal(signal.SIGTERM)
    assert (gunicorn.returncode, scalar("SELECT cents FROM accounts")) == (0, 70)
    assert "Traceback" not in log.read_text()
