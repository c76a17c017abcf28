"""The reasons for which a rule may decline a match, each with what the user can do about it."""

from typing import NamedTuple

NO_ADVICE = "nothing to do"


class Reason(NamedTuple):
    why: str
    advice: str = NO_ADVICE


class Invalid(Exception):
    """The pattern matched, but the rewrite would change the program."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.why)
        self.reason = reason


# The rewrite would not pay.
AS_FAST = Reason("Inductor's own kernel is as fast")
ATEN_AS_FAST = Reason("ATen's own kernel is as fast")
FLOAT64 = Reason("its gain has not been measured in float64")
UNMEASURED = Reason(
    "its gain has not been measured on this kind of device",
    "run `python -m fastops bench calibrate` once",
)
TOO_SMALL = Reason("too small to repay a separate call")
TOO_SMALL_YET = Reason("too small so far; a much larger batch will compile the graph again")
HOST_BOUND = Reason("the step waits for the host, and this adds to its work", "use a larger batch")
SIZED_BY_DATA = Reason("its size depends on the data", "call the fastops op if it is large")
FUSED_WITH_INPUT = Reason("Inductor fuses it with what computes its input")
FUSED_WITH_USER = Reason("Inductor fuses it into what follows, and need not store it")
SHARES_ITS_PASS = Reason("Inductor shares its pass over the input with another op")
NEEDS_PADDING = Reason(
    "the matmul that follows needs its rows padded", "make the rows a multiple of 16 bytes"
)
ATOMICS_AS_FAST = Reason(
    "stock's atomics are as fast", "call the fastops op if one index is very frequent"
)
ADDS_IN_PLACE = Reason("stock adds to the few rows in place")
PADDED_LOGITS = Reason("Inductor pads the logits for their matmuls, and overwrites them")
FEW_LOGITS = Reason("its logits take little memory")
MANY_WEIGHTS = Reason(
    "chunks would pass over the weights more than they save on the logits",
    "call fastops.linear_cross_entropy to trade that time for memory",
)
FOURTH_MATMUL = Reason(
    "its gradient depends on the results, so the logits are kept to save a fourth matmul",
    "call fastops.linear_token_stats to trade that time for memory",
)
STORES_LARGE = Reason("it would store a large tensor that Inductor keeps in registers")
RAISES_PEAK = Reason("the step would need more memory", "call the fastops op if time matters more")
SAVES_A_COPY = Reason(
    "its backward would need a copy of an input or output that the program is free to edit"
)

# The rewrite would change the program.
LOGITS_NEEDED = Reason(
    "the logits are also returned or used",
    "compile the loss alone",
)
UNKNOWN_LOSS = Reason(
    "the program does more with the logits than the rule can follow",
    "see the language-model page for what it follows",
)
PART_NEEDED = Reason("its intermediate result is used elsewhere", "call the fastops op")
HAS_POLICY = Reason(
    "a selective checkpoint's policy saves the logits", "leave the loss out of the checkpoint"
)
NO_KERNELS = Reason("fastops has no kernels for this GPU")
OVERRIDDEN = Reason("another library has put its own kernel in place of torch's")
NOT_PLAIN = Reason("it is a tensor subclass, or not dense", "give it plain, dense tensors")
ROUNDS = Reason("it would skip a rounding that `emulate_precision_casts` asks for")
