"""What `amends demo --serve` offers to try."""

import json
import shlex

from amends import Plan
from amends.v1 import transaction_pb2 as pb
from amends_demo.runner.narrator import Narrator
from amends_demo.runner.scenes import order_of, trip_with
from amends_demo.runner.stage import COORDINATOR, Stage
from amends_demo.shop import place_order
from amends_demo.travel import book_trip


def invite(stage: Stage, narrator: Narrator) -> None:
    plans = {
        "order-6": place_order(order_of("order-6", "kettle")),
        "trip-3": book_trip(trip_with("trip-3", "hatchback")),
    }
    commands = ["list", "show order-2"]
    for id, plan in plans.items():
        file = stage.folder / f"{id}.json"
        file.write_text(_plan_file(plan))
        commands.append(f"run {shlex.quote(str(file))} --id {id}")

    narrator.heading("Serving. In another terminal, try:")
    for command in commands:
        narrator.say(f"amends {command} --coordinator {stage.address(COORDINATOR)}", "cyan")
    narrator.say("Copy and edit a plan file to try more. The databases and logs are beside them.")
    if dashboard_url := stage.dashboard_url():
        narrator.say(f"Dashboard: {dashboard_url}", "cyan")
    else:
        narrator.say("Install the `dashboard` extra to follow it all in a browser too.")
    narrator.say("Press Ctrl-C to stop.")


def _plan_file(plan: Plan) -> str:
    """What `amends run` reads, for a plan that has no options but `uses`."""
    message = plan.to_proto()
    steps = [
        {
            "action": f"{step.participant}.{step.action}",
            "kind": pb.StepKind.Name(step.kind).removeprefix("STEP_KIND_").lower(),
            "payload": json.loads(step.payload.json),
            **({"uses": dict(step.uses)} if step.uses else {}),
        }
        for step in message.steps
    ]
    mode = pb.Mode.Name(message.mode).removeprefix("MODE_").lower()
    return json.dumps({"name": message.name, "mode": mode, "steps": steps}, indent=2) + "\n"
