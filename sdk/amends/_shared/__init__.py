"""Code that the client, the participant and the coordinator share. Not public."""
