"""The stories that the demo tells. Each runs a real transaction and checks how it ends."""

from datetime import timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from amends import Plan, State, Transaction
from amends_demo.books import dollars
from amends_demo.runner.narrator import Narrator
from amends_demo.runner.processes import DemoFailed
from amends_demo.runner.stage import COORDINATOR, Stage
from amends_demo.shop import Order, card_provider, inventory, payments, place_order
from amends_demo.shop.messages import Card
from amends_demo.travel import Trip, book_trip, suppliers, wallets

CUSTOMER = "customer-1"
TRAVELLER = "traveller-1"


def order_of(id: str, product: str, card: Card | None = None) -> Order:
    return Order(id=id, customer=CUSTOMER, product=product, quantity=1, cents=30_00, card=card)


def trip_with(id: str, car: str) -> Trip:
    return Trip(
        id=id, traveller=TRAVELLER, flight="to-lisbon", hotel="double-room", car=car, cents=900_00
    )


class Scenes:
    def __init__(self, stage: Stage, narrator: Narrator) -> None:
        self._stage = stage
        self._narrator = narrator
        self.by_title = {
            "A saga commits": self._commit,
            "Out of stock: the saga aborts, and the customer is refunded": self._refund,
            "TCC confirms a trip": self._confirm,
            "No car: TCC cancels the trip": self._cancel,
            "A card payment finishes later, by webhook": self._webhook,
            "A card payment never finishes": self._deadline,
            "The coordinator is killed in mid-saga": self._crash,
        }

    def _commit(self) -> None:
        self._narrator.say("An order for a kettle: four services, each with its own database.")
        self._order(order_of("order-1", "kettle"), State.COMMITTED)

    def _refund(self) -> None:
        self._narrator.say("The customer has paid by the time the teapot turns out to be gone.")
        self._order(order_of("order-2", "teapot"), State.ABORTED)

    def _confirm(self) -> None:
        self._narrator.say("A flight, a room, a car and the money are held, then all confirmed.")
        self._trip(trip_with("trip-1", "hatchback"), State.COMMITTED)

    def _cancel(self) -> None:
        self._narrator.say("The convertible is sold out, so whatever was held is let go.")
        self._trip(trip_with("trip-2", "convertible"), State.ABORTED)

    def _webhook(self) -> None:
        self._narrator.say("The step stays pending until the provider's webhook wakes it.")
        self._order(order_of("order-3", "kettle", card="slow"), State.COMMITTED)

    def _deadline(self) -> None:
        self._narrator.say("At the deadline the saga aborts, and the undo voids the charge.")
        order = order_of("order-4", "kettle", card="silent")
        self._order(order, State.ABORTED, deadline=timedelta(seconds=2))

    def _crash(self) -> None:
        stage, narrator = self._stage, self._narrator
        order = order_of("order-5", "kettle")
        before = self._shop_figures(order)

        narrator.say("Inventory is frozen, so the saga stalls just after it takes the money.")
        with stage.processes.frozen("inventory"):
            stage.client.start(place_order(order), id=order.id)
            stage.processes.wait_until(lambda: self._is_paid(order), "the payment")
            narrator.say(f"kill -9 {stage.processes.pid(COORDINATOR)}", "bold red")
            stage.processes.kill(COORDINATOR)
            halfway = self._shop_figures(order)
        narrator.change(before, halfway)

        narrator.say("A new coordinator reads the log, and finishes. Nobody is charged twice.")
        stage.start_coordinator()
        self._tell_ending(order.id, State.COMMITTED)
        narrator.change(halfway, self._shop_figures(order))

    def _order(
        self, order: Order, ending: State, deadline: timedelta = timedelta(minutes=5)
    ) -> None:
        before = self._shop_figures(order)
        self._run(place_order(order, deadline), order.id, ending)
        self._narrator.change(before, self._shop_figures(order))

    def _trip(self, trip: Trip, ending: State) -> None:
        before = self._travel_figures(trip)
        self._run(book_trip(trip), trip.id, ending)
        self._narrator.change(before, self._travel_figures(trip))

    def _run(self, plan: Plan, id: str, ending: State) -> None:
        self._stage.client.start(plan, id=id)
        self._tell_ending(id, ending)

    def _tell_ending(self, id: str, ending: State) -> None:
        def finished() -> Transaction | None:
            transaction = self._stage.client.get(id)
            return transaction if transaction.finished else None

        # Not client.wait(), so that a service that dies is reported at once, with its log.
        transaction = self._stage.processes.wait_until(finished, f"{id} to finish")
        self._narrator.history(transaction)
        if transaction.state is not ending:
            raise DemoFailed(f"{id} should have {ending}, but it {transaction.state}.")

    def _is_paid(self, order: Order) -> bool:
        sales = select(func.count()).where(payments.Sale.order_id == order.id)
        with self._session("payments") as session:
            return bool(session.scalar(sales))

    def _shop_figures(self, order: Order) -> dict[str, str]:
        if order.card:
            provider = self._stage.databases[card_provider.NAME]
            money = {"card takings": dollars(card_provider.cents_in_status(provider, "succeeded"))}
        else:
            with self._session("payments") as session:
                money = {"account": dollars(session.get_one(payments.Account, CUSTOMER).cents)}
        with self._session("inventory") as session:
            on_hand = session.get_one(inventory.Stock, order.product).on_hand
        return {**money, f"{order.product}s": str(on_hand)}

    def _travel_figures(self, trip: Trip) -> dict[str, str]:
        with self._session("wallets") as session:
            wallet = session.get_one(wallets.Wallet, trip.traveller)
            figures = {"wallet": dollars(wallet.available_cents)}
        for service, item in {
            "flights": trip.flight,
            "hotels": trip.hotel,
            "cars": trip.car,
        }.items():
            with self._session(service) as session:
                figures[service] = str(session.get_one(suppliers.Item, item).free)
        return figures

    def _session(self, service: str) -> Session:
        return Session(self._stage.databases[service])
