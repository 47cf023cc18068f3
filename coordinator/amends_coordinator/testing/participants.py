"""The ways in which a test may list its participants."""

from collections.abc import Iterable, Mapping

from amends.participant import Participant

Participants = Participant | Iterable[Participant] | Mapping[str, Participant]


def by_name(given: Participants) -> dict[str, Participant]:
    if isinstance(given, Participant):
        given = [given]
    named: dict[str, Participant] = {}
    for participant in given.values() if isinstance(given, Mapping) else given:
        if not isinstance(participant, Participant):
            raise TypeError(
                f"List Participant objects, such as [payments, inventory], not {participant!r}."
            )
        if named.setdefault(participant.name, participant) is not participant:
            raise ValueError(f"Two participants are named {participant.name!r}. List only one.")
    return named
