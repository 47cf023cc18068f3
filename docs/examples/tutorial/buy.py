import sys

from amends import Client, Saga


def place_order(kettles: int) -> Saga:
    order = {"kettles": kettles, "cents": 1000 * kettles}
    return Saga("place-order").step("payments.charge", order).step("inventory.reserve", order)


if __name__ == "__main__":
    order_id, kettles = sys.argv[1], int(sys.argv[2])
    with Client("127.0.0.1:7400") as client:
        result = client.run(place_order(kettles), id=order_id, timeout=None)
    if result.committed:
        print(f"Bought. {result.output('payments.charge')} cents are left.")
    else:
        print(f"Not bought: {result.failure}")
