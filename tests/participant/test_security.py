import grpc
import pytest

from amends import SetupError, Tls
from amends._shared.security import bearer
from amends.participant import access
from amends.v1 import participant_pb2 as pb
from amends.v1.participant_pb2_grpc import ParticipantServiceStub
from tests.participant.rig import batch, compensate, confirm, execute, only
from tests.participant.servers import SHELLS, own_server
from tests.support.certificates import Authority

pytestmark = only("sqlite")
each_shell = pytest.mark.parametrize("shell", SHELLS)


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def from_afar(monkeypatch):
    """The calls stay on loopback, and are judged as if they came from another machine."""
    monkeypatch.setattr(access, "is_local", lambda peer: False)


def statuses(address, credentials=None, token=None):
    """The set of status names that all five calls end with."""
    options = {"metadata": bearer(token) if token else ()}
    found = set()
    connect = grpc.secure_channel if credentials else grpc.insecure_channel
    with connect(address, *([credentials] if credentials else [])) as channel:
        stub = ParticipantServiceStub(channel)
        for call in [
            lambda: stub.Execute(execute("a.0"), **options),
            lambda: stub.Confirm(confirm("a.0"), **options),
            lambda: stub.Compensate(compensate("b.0"), **options),
            lambda: list(stub.Batch(batch(execute("c.0")), **options)),
            lambda: stub.Forget(pb.ForgetRequest(participant="bank", keys=["d.0"]), **options),
        ]:
            try:
                call()
                found.add("OK")
            except grpc.RpcError as error:
                assert "s3cret" not in error.details()
                found.add(error.code().name)
    return found


@each_shell
def test_a_token_is_needed_for_every_call_even_on_loopback(rig, shell):
    rig.add_pay()
    address = own_server(rig, shell, token=["s3cret", "s3cret-next"])
    assert statuses(address) == statuses(address, token="s3cre") == {"UNAUTHENTICATED"}
    assert rig.states() == []
    assert statuses(address, token="s3cret") == statuses(address, token="s3cret-next") == {"OK"}


@each_shell
def test_another_machine_needs_both_tls_and_a_token(rig, shell, authority, from_afar):
    trusting = authority.channel_credentials()
    tls = authority.server_tls()
    with type(rig)(rig.storage, rig.storage.url) as plain:
        assert statuses(own_server(plain, shell)) == {"UNAUTHENTICATED"}
    with type(rig)(rig.storage, rig.storage.url) as token_only:
        address = own_server(token_only, shell, token="s3cret")
        assert statuses(address, token="s3cret") == {"UNAUTHENTICATED"}
    with type(rig)(rig.storage, rig.storage.url) as tls_only:
        assert statuses(own_server(tls_only, shell, tls), trusting) == {"UNAUTHENTICATED"}
    assert rig.states() == []
    assert statuses(own_server(rig, shell, tls, token="s3cret"), trusting, "s3cret") == {"OK"}


@each_shell
def test_a_client_certificate_does_in_place_of_a_token(rig, shell, authority, tmp_path, from_afar):
    tls = authority.server_tls(verify_clients=True)
    address = own_server(rig, shell, tls, client_names="coordinator")

    def showing(identity):
        return statuses(address, authority.channel_credentials(identity))

    assert showing(None) == {"UNAVAILABLE"}
    assert showing(Authority(tmp_path, "other").issue("coordinator")) == {"UNAVAILABLE"}
    assert showing(authority.issue("neighbour")) == {"UNAUTHENTICATED"}
    assert rig.states() == []
    assert showing(authority.issue("coordinator")) == {"OK"}


@each_shell
def test_insecure_lets_a_mesh_do_the_checking(rig, shell, from_afar):
    assert statuses(own_server(rig, shell, insecure=True)) == {"OK"}


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", ":0"])
def test_an_open_address_is_turned_down_before_it_is_bound(rig, authority, address, monkeypatch):
    monkeypatch.setattr(grpc, "server", None)
    for options in ({}, {"token": "s3cret"}, {"tls": authority.server_tls()}):
        with pytest.raises(SetupError, match="insecure=True"):
            rig.running.start(address, **options)


def test_peers_are_local_only_on_loopback_or_a_socket_file(rig, tmp_path):
    for peer in ("ipv4:127.0.0.1:1", "ipv6:%5B::1%5D:1", "ipv6:[::1]:1", "unix:"):
        assert access.is_local(peer)
    for peer in ("ipv4:192.0.2.1:1", "ipv6:%5B2001:db8::1%5D:1", "unknown", ""):
        assert not access.is_local(peer)
    with rig.running.start(f"unix:{tmp_path}/s") as server:
        assert statuses(server.address) == {"OK"}


@pytest.mark.parametrize("token", ["", [], b"s3cret", "s3cret\n"])
def test_a_token_that_could_not_work_is_turned_down_unquoted(rig, token):
    with pytest.raises(SetupError, match="token") as caught:
        rig.running.start("127.0.0.1:0", token=token)
    assert "s3cret" not in str(caught.value)


def test_bad_tls_files_are_named(rig, authority, tmp_path):
    with pytest.raises(SetupError, match=r"Cannot read .*absent\.key"):
        rig.running.start("127.0.0.1:0", tls=Tls(authority.certificate, tmp_path / "absent.key"))
    with pytest.raises(SetupError, match="not a PEM pair"):
        rig.running.start("127.0.0.1:0", tls=Tls(authority.certificate, authority.issue("x").key))
