"""Rewrites of `graph` ops, written as plain functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import GreedyRewritePatternApplier, PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.transforms.common_subexpression_elimination import cse

from ..dialects.common.module import REFERENCE, find_function, main_function
from ..dialects.graph import GraphBuilder, StageOp
from ..dialects.kernel import CompiledStageOp, KernelOp
from ..errors import OpenSizeError

OpT = TypeVar("OpT", bound=Operation)
Replacement = Callable[[OpT, GraphBuilder], SSAValue | None]


@dataclass
class Rule(RewritePattern, Generic[OpT]):
    """Replaces an op by the value that `replacement` builds, unless that returns None having built nothing.

    A rule that needs a number where the op has a run-time size leaves the op alone.
    """

    kind: type[OpT]
    replacement: Replacement[OpT]

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, self.kind) or isinstance(op.parent_op(), KernelOp):
            return
        previous = op.prev_op
        try:
            value = self.replacement(op, GraphBuilder(rewriter, op.location))
        except OpenSizeError:
            while (built := op.prev_op) is not None and built is not previous:
                rewriter.erase(built)
            rewriter.has_done_action = False
            return
        if value is not None:
            rewriter.replace(op, [], [value])


def rule(kind: type[OpT]) -> Callable[[Replacement[OpT]], Rule[OpT]]:
    """A decorator that makes a function the `Rule` for ops of one class."""
    return lambda replacement: Rule(kind, replacement)


def _apply(parent: Operation, rules: tuple[RewritePattern, ...]) -> None:
    """Apply rules in an op's region until none fits, and then drop unused and repeated ops."""
    walker = PatternRewriteWalker(GreedyRewritePatternApplier(list(rules)))
    walker.rewrite_region(parent.regions[0])
    cse(parent.regions[0])


def stages(module: ModuleOp) -> list[StageOp]:
    """The model's stages, in order; none before `partition`."""
    return [op for op in main_function(module).body.block.ops if isinstance(op, StageOp)]


def is_partitioned(module: ModuleOp) -> bool:
    """Whether the module has stages, or has already been lowered past them."""
    return bool(stages(module)) or find_function(module, REFERENCE) is not None


def rewrite(module: ModuleOp, *rules: RewritePattern) -> None:
    """Apply rules to the model until none fits. They must not undo one another. Once there are stages, do nothing."""
    if not is_partitioned(module):
        _apply(main_function(module), rules)


def unfused_stages(module: ModuleOp) -> list[CompiledStageOp]:
    """The stages that become CPU kernels, up to the time when their ops are fused."""
    compiled = [stage for stage in stages(module) if isinstance(stage, CompiledStageOp)]
    return [stage for stage in compiled if not any(isinstance(op, KernelOp) for op in stage.walk())]


def rewrite_compiled_stages(module: ModuleOp, *rules: RewritePattern) -> None:
    """Apply rules in the `unfused_stages`."""
    for stage in unfused_stages(module):
        _apply(stage, rules)
