"""The ways that a dispatched call can fail before it computes."""


class RefusalError(ValueError):
    """The rule does not accept these layouts. Every rank raises it, and none has communicated."""


class NoRuleError(NotImplementedError):
    """The operator has no layout rule."""


class RuleError(RuntimeError):
    """The rule's answer cannot be a layout of the operator's outputs."""
