"""gRPC options for every channel and server."""

from amends._shared.limits import MAX_RESPONSE_BYTES
from amends._shared.security import is_loopback

Options = list[tuple[str, int | str]]

_CHANNEL: Options = [
    # gRPC's own backoff grows to two minutes, long after the server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Otherwise a new channel inherits the failed state of another one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
]

# Replicas of a participant share its load.
PARTICIPANT_CHANNEL: Options = [*_CHANNEL, ("grpc.lb_policy_name", "round_robin")]

# A caller stays with one node, since moving between nodes moves ownership of its transactions.
# Pings find a node that has frozen or vanished with a call still waiting on it.
COORDINATOR_CHANNEL: Options = [
    *_CHANNEL,
    ("grpc.lb_policy_name", "pick_first"),
    ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]

SERVER: Options = [
    # By default a second server binds the same port silently, and takes half the calls.
    ("grpc.so_reuseport", 0),
    # Clients resolve DNS again only when they reconnect, and so find new replicas.
    ("grpc.max_connection_age_ms", 5 * 60 * 1000),
    ("grpc.http2.min_ping_interval_without_data_ms", 2000),
    ("grpc.keepalive_permit_without_calls", 1),
]


def toward(address: str, options: Options) -> Options:
    """By default, http_proxy would carry even loopback calls, and their token, off the machine."""
    return [*options, ("grpc.enable_http_proxy", 0)] if is_loopback(address) else options
