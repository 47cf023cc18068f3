"""What `amends demo` does around the services: start them, play the scenes, audit, stop."""
