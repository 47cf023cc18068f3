from datetime import timedelta

from google.protobuf.duration_pb2 import Duration


def seconds_of(duration: timedelta, option: str) -> float:
    if not isinstance(duration, timedelta):
        raise TypeError(
            f"{option}= takes a timedelta, such as timedelta(seconds=30), not {duration!r}."
        )
    return duration.total_seconds()


def set_duration(field: Duration, duration: timedelta, option: str) -> None:
    if seconds_of(duration, option) <= 0:
        raise ValueError(f"{option}= must be longer than zero. Leave it out for the default.")
    field.FromTimedelta(duration)
