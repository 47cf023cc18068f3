"""Plan checks and the state machine. Time and randomness come in as arguments."""
