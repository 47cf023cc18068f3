import grpc
import pytest

from amends import Client, NotAllowed, Saga
from amends.v1 import coordinator_pb2 as api
from amends.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from tests.support.certificates import Authority
from tests.support.coordinator import Coordinator
from tests.support.ledger import Ledger
from tests.support.waiting import free_port, wait_until

PLAN = Saga("plan").step("ledger.work", {"card": "4111-private"})
SERVICE = api.DESCRIPTOR.services_by_name["CoordinatorService"]
OPERATORS_ONLY = {"Retry", "Resolve", "Pause", "Resume"}


def code_of(channel, method, token):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    try:
        list(channel.unary_stream(f"/{SERVICE.full_name}/{method}")(b"", metadata=metadata))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_every_call_needs_a_token_and_some_an_operators(tmp_path, ledger):
    tokens = tmp_path / "callers"
    tokens.write_bytes(b"\xef\xbb\xbfsecret-old\r\nsecret-new\r\n")
    settings = {"caller_token_file": tokens, "operator_token": "secret-operator"}
    with (
        Coordinator(tmp_path, {"ledger": ledger.address}, **settings) as coordinator,
        grpc.insecure_channel(coordinator.address) as channel,
        Client(coordinator.address, token="secret-new") as caller,
    ):
        for method in SERVICE.methods_by_name:
            for token in (None, "secret-wrong"):
                assert code_of(channel, method, token) == "UNAUTHENTICATED"
            is_denied = code_of(channel, method, "secret-old") == "PERMISSION_DENIED"
            assert is_denied == (method in OPERATORS_ONLY)
            assert code_of(channel, method, "secret-operator") in ("OK", "INVALID_ARGUMENT")

        request = api.GetRequest(id=caller.run(PLAN).id, view={"include_payloads": True})
        get = CoordinatorServiceStub(channel).Get
        with pytest.raises(grpc.RpcError, match="operator's credentials"):
            get(request, metadata=[("authorization", "Bearer secret-new")])
        assert "4111" in str(get(request, metadata=[("authorization", "Bearer secret-operator")]))
        with pytest.raises(NotAllowed):
            caller.abort(request.id, override_restored=True)

        tokens.write_text("secret-new\n")
        wait_until(lambda: code_of(channel, "List", "secret-old") == "UNAUTHENTICATED")
        assert caller.run(PLAN).committed
        assert "secret-" not in coordinator.log
        assert "4111" not in coordinator.log


def test_certificates_name_operators_and_participants_verify_the_coordinator(tmp_path):
    authority = Authority(tmp_path)
    tls, own = authority.server_tls(verify_clients=True), authority.issue("coordinator")
    settings = {
        "tls_certificate": tls.certificate,
        "tls_key": tls.key,
        "tls_client_ca": tls.client_ca,
        "operator_names": "on-call",
    }
    access = {"tls": tls, "token": "secret-link", "client_names": "coordinator"}
    with Ledger(tmp_path) as ledger, ledger.participant.start("127.0.0.1:0", **access) as server:
        link = {"address": server.address, "token": "secret-link", "ca": str(authority.certificate)}
        link |= {"certificate": str(own.certificate), "key": str(own.key)}
        with Coordinator(tmp_path, {"ledger": link}, **settings) as coordinator:

            def client(name):
                credentials = authority.channel_credentials(authority.issue(name))
                return Client(coordinator.address, credentials=credentials)

            with client("shop") as caller, client("on-call") as operator:
                assert caller.run(PLAN).committed
                with pytest.raises(NotAllowed):
                    caller.pause("ledger")
                operator.pause("ledger", actor="someone")
                waiting = caller.start(PLAN)
                retried = operator.retry(waiting.id, actor="someone")
                assert "someone (on-call)" in [event.actor for event in retried.history]
            stranger = Authority(tmp_path, "other").issue("on-call")
            for identity in (None, stranger):
                credentials = authority.channel_credentials(identity)
                with grpc.secure_channel(coordinator.address, credentials) as channel:
                    assert code_of(channel, "List", None) == "UNAVAILABLE"


def test_calls_on_loopback_never_go_through_a_proxy(tmp_path, ledger):
    env = {"https_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "no_grpc_proxy": ""}
    with (
        Coordinator(tmp_path, {"ledger": ledger.address}, env=env) as coordinator,
        Client(coordinator.address) as client,
    ):
        assert client.run(PLAN).committed
