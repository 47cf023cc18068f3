"""Tools for testing your own plans and participants."""
