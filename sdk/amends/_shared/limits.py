"""The limits that the contract states."""

KIB = 1024
MIB = 1024 * KIB

MAX_ID_CHARS = 255
MAX_NAME_CHARS = 128
MAX_KEY_CHARS = 64
MAX_TEXT_CHARS = 500
MAX_STEPS = 2000

MAX_PAYLOAD_BYTES = MIB
MAX_PROGRESS_BYTES = 16 * KIB
MAX_PLAN_BYTES = 16 * MIB
MAX_OUTPUTS_BYTES = 16 * MIB
# A payload with its inputs. It leaves room for the envelope within gRPC's default of 4 MiB.
MAX_COMMAND_BYTES = 3 * MIB + 512 * KIB

MAX_BATCH_ITEMS = 256
# A batch grows to this size; an item that is larger travels alone.
BATCH_BYTES = MIB
MAX_FORGET_KEYS = 1000

# The largest messages between a caller and the coordinator.
MAX_REQUEST_BYTES = MAX_PLAN_BYTES + MIB
MAX_VIEW_BYTES = 64 * MIB
MAX_RESPONSE_BYTES = 2 * MAX_VIEW_BYTES
