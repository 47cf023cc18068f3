"""The processes under measurement. The peers' programs run in an environment without Amends."""
