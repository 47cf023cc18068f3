import json
import os
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

from amends_coordinator.cli import main
from tests.client.fixtures import client, dead_address, id, running_bank, running_coordinator

__all__ = ["client", "dead_address", "id"]


@pytest.fixture(scope="package")
def bank(tmp_path_factory):
    with running_bank(tmp_path_factory.mktemp("bank")) as bank:
        yield bank


@pytest.fixture(scope="package")
def coordinator(tmp_path_factory, bank):
    with running_coordinator(tmp_path_factory.mktemp("coordinator"), bank) as coordinator:
        yield coordinator


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def amends_at():
    """Runs the command in this process, against the coordinator at an address."""

    def run(address, *arguments, input=None, env=None):
        cleared = {name: None for name in os.environ if name.startswith("AMENDS_")}
        result = CliRunner().invoke(
            main,
            [str(argument) for argument in arguments],
            input=json.dumps(input) if isinstance(input, dict) else input,
            env={**cleared, "AMENDS_COORDINATOR": address, **(env or {})},
            catch_exceptions=False,
            # Otherwise click would strip the escape sequences that tests look for.
            color=bool(env and env.get("FORCE_COLOR")),
        )
        return Ran(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def amends(amends_at, coordinator):
    return lambda *arguments, **options: amends_at(coordinator.address, *arguments, **options)
