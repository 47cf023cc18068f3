"""A seeded simulation of the real core and the real guard under faults.

One seed is one transaction's whole life, from its start to its clean-up. The log, the nodes'
driver, the network and the handlers are models, and share one clock and one source of chance.
"""
