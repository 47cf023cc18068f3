"""A network, then a subnet and perhaps a firewall together, then a machine."""

from dataclasses import dataclass
from ipaddress import ip_network

from amends import Context, Done, Participant, Refuse, Saga
from docs.examples.provisioning.cloud import Cloud, QuotaExceeded


@dataclass
class Network:
    cidr: str


def provision(network: Network) -> Saga:
    return (
        Saga("provision")
        .step("cloud.network", network, name="network")
        .step("cloud.subnet", name="subnet", after="network", uses="network")
        .step(
            "cloud.firewall",
            name="firewall",
            after="network",
            uses="network",
            when=("network", "public"),
        )
        .step("cloud.machine", name="machine", uses=["subnet", "firewall"])
    )


def provisioner(cloud: Cloud) -> Participant:
    participant = Participant("cloud")

    def create(ctx: Context, kind: str, *parents: str) -> str:
        try:
            return cloud.create(ctx.key, kind, *parents)
        except QuotaExceeded as error:
            raise Refuse(str(error), code="quota") from error

    @participant.external("network")
    def network(ctx: Context, request: Network) -> Done[str]:
        label = "public" if ip_network(request.cidr).is_global else "private"
        return Done(create(ctx, "network"), label=label)

    @participant.external("subnet")
    def subnet(ctx: Context, _payload: None) -> str:
        return create(ctx, "subnet", ctx.input("network", str))

    @participant.external("firewall")
    def firewall(ctx: Context, _payload: None) -> str:
        return create(ctx, "firewall", ctx.input("network", str))

    @participant.external("machine")
    def machine(ctx: Context, _payload: None) -> str:
        parents = [ctx.input("subnet", str)]
        if firewall_id := ctx.input("firewall", str, default=None):
            parents.append(firewall_id)
        return create(ctx, "machine", *parents)

    def delete(ctx: Context, _payload: Network | None, _id: str | None) -> None:
        # By key: there is no id where the answer to the creation was lost.
        cloud.delete(ctx.key)

    for action in (network, subnet, firewall, machine):
        action.compensate(delete)
    return participant
