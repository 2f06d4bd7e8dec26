"""The checks that every search makes of its options."""

from warpbook.runtime.call import Call
from warpbook.runtime.checks import whole_number
from warpbook.runtime.memory import refuse_capture


def check_options(call: Call, name: str, max_memory: int | None) -> None:
    if max_memory is not None:
        whole_number(max_memory, "max_memory", at_least=1)
    if call.card is not None:
        refuse_capture(name)
