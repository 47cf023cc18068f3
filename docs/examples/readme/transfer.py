from amends import Client, Saga

with Client("127.0.0.1:7400") as client:
    for target in ("savings", "closed"):
        plan = (
            Saga("transfer")
            .step("bank.move", {"id": "checking", "cents": -300}, name="debit")
            .step("bank.move", {"id": target, "cents": 300}, name="credit")
        )
        result = client.run(plan, id=f"transfer-to-{target}")  # the same id never runs twice
        print(result.state, result.failure or "")
