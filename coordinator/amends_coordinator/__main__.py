from amends_coordinator.cli import main

main(prog_name="amends")
