"""Which values one of two runs has taken over from the other."""

from dataclasses import dataclass

from npu_probe.analysis.align.view import Marks, View
from npu_probe.analysis.calls import is_stage
from npu_probe.analysis.pair.records import Pair
from npu_probe.storage.following import can_be_followed, is_followed, is_stage_result, leader_id
from npu_probe.storage.records import Value


@dataclass(frozen=True)
class Following:
    """One run has followed the other. Its records hold its own values, and it went on with the leader's."""

    follower: int  # 0 if it is the target
    marks: Marks
    is_by_token: bool = False  # their steps need not be numbered alike

    def covers(self, pair: Pair) -> bool:
        """Whether the follower had the leader's record of this module call before it."""
        a, b = pair.target, pair.reference
        is_same_step = a.step == b.step or self.is_by_token
        if self.marks.taken is not None:
            return can_be_followed(a) and can_be_followed(b) and is_same_step
        if not (can_be_followed(a) and can_be_followed(b) and a.line.module == b.line.module and is_same_step):
            return False
        is_numbered_alike = a.line.phase == "forward" and not (a.recomputed or b.recomputed)
        return a.line.call == b.line.call if is_numbered_alike else pair.certain

    def takes(self, pair: Pair, value: Value, other: Value, is_result: bool) -> bool:
        """Whether the follower went on with the leader's value at this edge of a call that it `covers`."""
        own, leader = (other, value) if self.follower else (value, other)
        if self.marks.taken is not None and (self.marks.took is not None or pair.target.phase != "optimizer"):
            return own in self.marks.taken
        if own.path != leader.path or own.shard is not None or not is_followed(leader, own.shape, own.dtype):
            return False
        if is_stage(pair.target):
            return is_result and is_stage_result(leader) and pair.target.phase == "forward"
        return True

    def drew_in(self, pair: Pair) -> bool:
        """Whether the follower's own code in this call drew random numbers that were not the leader's."""
        record = (pair.target, pair.reference)[self.follower]
        return record.name in self.marks.drew


def find_following(target: View, reference: View) -> Following | None:
    for side, (view, other) in enumerate(((target, reference), (reference, target))):
        if view.marks is not None and view.marks.leader == leader_id(other.header):
            return Following(side, view.marks, bool(target.token_count))
    return None
