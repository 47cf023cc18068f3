"""Bank transfers on real processes, while the processes are killed, frozen and cut off."""
