"""How a shipped reference declines a call that it does not model."""

UNLIMITED = 2147483647  # torch_npu's default for a number of tokens


def decline(cases: dict[str, object]) -> None:
    """Have the call listed as unchecked if any of these holds. The keys are the reasons that the user reads."""
    if reasons := [reason for reason, holds in cases.items() if holds]:
        raise NotImplementedError(", ".join(reasons))
