"""The rules for a row's scale that both FP8 kernels follow: scale = max(largest |weight| / 448, a tiny least scale)."""

from peft_materialize.common.errors import MaterializeError

LARGEST_CODE = 448.0  # the largest value of E4M3
LEAST_SCALE = 2.0**-100  # for a row of zeros


def not_finite_error(name: str) -> MaterializeError:
    """Return the refusal for a matrix that has no finite scale."""
    return MaterializeError(f"{name} has NaN or infinity, which FP8 cannot hold", "check the inputs for bad values")
