"""Messages filled at random, from values that are likely to get past the first check."""

_TEXTS = ["", "\0", "'; --%_\\", "😀" * 300, "a\r\nb", "x" * 20_000]
_LIKELY = {
    "id": ["fuzz-1", "fuzz-2", "fuzz-3", "fuzz-4"],
    "participant": ["ledger"],
    "action": ["work", "hold"],
    "json": ['{"pending": true}', "{}", "{"],
}
_NUMBERS = [0, 1, 2, 3, 4, 99, 2**31 - 1]


def random_message(message_type, chance):
    message = message_type()
    _fill(message, chance)
    return message


def _fill(message, chance):
    for field in message.DESCRIPTOR.fields:
        is_needed = field.name in ("id", "plan", "name", "steps", "participant", "action")
        if field.name == "wait" or chance.random() > (0.95 if is_needed else 0.25):
            continue
        current = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            current[_text("", chance)] = _text("", chance)
        elif hasattr(current, "add"):
            for _ in range(chance.randrange(3)):
                _fill(current.add(), chance)
        elif field.message_type:
            current.SetInParent()
            _fill(current, chance)
        elif hasattr(current, "append"):
            current.append(_scalar(field, chance))
        else:
            setattr(message, field.name, _scalar(field, chance))


def _text(name, chance):
    return chance.choice(_LIKELY.get(name, ["a", "b"]) if chance.random() < 0.9 else _TEXTS)


def _scalar(field, chance):
    if field.type == field.TYPE_STRING:
        return _text(field.name, chance)
    if field.type == field.TYPE_BYTES:
        return chance.randbytes(9)
    if field.type == field.TYPE_BOOL:
        return True
    if field.type == field.TYPE_INT64:
        return chance.choice([*_NUMBERS, -1, 2**63 - 1, -(2**63)])
    return chance.choice(_NUMBERS if field.type == field.TYPE_UINT32 else [*_NUMBERS, -1])
