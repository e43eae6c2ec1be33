"""Which cases one kernel gets on one number of ranks, when each is due, and the calls that it makes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ...numerics.values import Values
from ...ranks.world_sizes import NAME
from ...specs import OpSpec
from ...specs.fusion import Result, Role
from ..options import Options
from . import scenarios
from .calls import Call, Part, fusion_of
from .cases import CASES, FUSED, INTERPRETED_SHAPES, KEYWORD, LAYERS, ROUTINGS, SCHEME, SHAPES, Case
from .choices import BACKWARD, DERIVED, GRADIENT, LAYOUT, Choices, name_of
from .declared import DTYPES, Declared
from .draws import Draw, rounded_up

#: Communication goes first: its trials tell how long to wait for a kernel that may hang with no peers.
_RUNNING_ORDER = ("communication", "computation", "fused")
_BY_STANDARD = "a standard decides the rounding, so accumulation in fp32 is not demanded"
_BIAS_FIX = "add it once, after the reduction and outside the scales"


class Task(NamedTuple):
    """One case in one layer, in one dtype and on one number of ranks: what a check owes."""

    size: int
    dtype: str
    layer: str
    case: Case

    @property
    def is_alone(self) -> bool:
        return self.layer == "computation" and self.size > 1

    @property
    def ranks(self) -> int:
        """How many take part in a call, but for sub-groups."""
        return 1 if self.is_alone else self.size

    def name(self, device: str) -> str:
        """In the account."""
        options = f"--num-cards={self.size} --dtype={self.dtype} --case={self.layer}/{self.case.name}"
        return options if device == "cpu" else f"--device={device} {options}"


def traits_of(spec: OpSpec) -> set[str]:
    """What a case may need of an operator: these, and the names of its operands' dimensions."""
    fusion = fusion_of(spec)
    dims = {dim for each in fusion.operands for dim in each.dims.replace("t", "m").split()}
    traits = {
        "matmul": fusion.weight,
        "batch": dims & {"b", "..."},
        "experts": fusion.routing,
        "dense": not fusion.routing,
        "unquantised": not fusion.quantised,
        "exact": spec.exact,
        # The order of dispatched rows is free, so their gradient is checked by the round trip.
        "gradients": spec.differentiable and Result.EXPERT_ROWS not in fusion.results,
    }
    return dims | {name for name, has_it in traits.items() if has_it}


def is_selected(names: Sequence[str], layer: str = "fused", case: str = DERIVED) -> bool:
    """By --case, which takes a layer, a case, or both. A layer stands for its named cases."""
    return not names or not {layer * (case != DERIVED), case, f"{layer}/{case}"}.isdisjoint(names)


class Plan:
    def __init__(self, spec: OpSpec, declared: Declared, size: int, options: Options) -> None:
        self.spec, self.declared, self.size, self._options = spec, declared, size, options
        self._fusion = fusion_of(spec)
        self.cases = [replace(case, skipped=case.skipped or self._ruled_out(case)) for case in self._cases()]

    def tasks(self, dtypes: Sequence[str], survey: Sequence[int] = ()) -> Iterator[Task]:
        """In running order: every case that the options select, or the turns of a survey over the sizes ``survey``."""
        for dtype, layer in product(dtypes, _RUNNING_ORDER):
            cases = [case for case in self.cases if layer in case.layers]
            for turn, case in enumerate(case for case in cases if is_selected(self._options.cases, layer, case.name)):
                in_turn = dtypes[(turn + self.size) % len(dtypes)] == dtype
                if self._is_due(case, layer, turn, in_turn, survey) if survey else in_turn or not case.once:
                    yield Task(self.size, dtype, layer, case)

    @property
    def plain_backward(self) -> Case | None:
        """The gradients that a kernel is likeliest to take, if it may owe any."""
        may_owe = any(case.is_backward and not case.skipped for case in self.cases)
        return Case("backward", "", scenarios.one_backward, FUSED, ("aligned", "usual")) if may_owe else None

    def derived(self, choices: Choices, skipped: str | None = None) -> Case:
        declared, fusion = self.declared, self._fusion
        schemes = {each.name: each for each in declared.schemes if fusion.quantised}
        shape = choices.get("shape", "usual")
        if isinstance(shape, int):  # among those that fit this many ranks
            fitting = self._declared_shapes(self.size)
            shape = fitting.index(declared.shapes[shape]) if declared.shapes[shape] in fitting else shape
        case = Case(name_of(choices) or "usual", "", scenarios.derived, FUSED, (shape, shape), is_derived=bool(choices))
        case = replace(case, routing=choices.get("routing", case.routing), batch=choices.get("batch"))
        keywords = tuple(name for name in fusion.domain.keywords if name in choices)
        is_batched = case.batch or fusion.always_batched
        case = replace(case, keywords=tuple(name for name in keywords if is_batched or name != "sequence_dim"))
        case = replace(case, scheme=schemes.get(choices.get("scheme", next(iter(schemes), ""))))
        return replace(case, skipped=skipped or self._ruled_out(case))

    def choices_of(self, case: Case, call: Call) -> Choices:
        """Those that come nearest to a call of any case."""
        if case.is_derived or self.declared.shapes:
            return case.choices
        sizes = {"batch" if dim == "b" else dim: own for dim, own in call.sizes.items()}
        if self._fusion.scattered:
            sizes[self._fusion.scattered] //= (
                len(call.reference_inputs) if len(call.reference_inputs) > 1 else self.size
            )
        layouts = {name: own for name, own in call.manner.layouts.items() if name in call.names()}
        layouts[GRADIENT] = call.manner.gradient_layout
        chosen = {name + LAYOUT: own for name, own in layouts.items() if own != "contiguous"}
        chosen |= {"routing": case.routing} if case.routing in ROUTINGS else {}
        chosen |= {"scheme": call.scheme.name} if call.scheme else {}
        return dict.fromkeys([*[BACKWARD] * case.is_backward, *case.keywords], True) | sizes | chosen

    def together(self, case: Case, dtype: str, copying: bool) -> list[Part]:
        groups = self._sub_groups(case) if case.groups else [tuple(range(self.size))]
        return [Part(group, self._calls(case, dtype, copying, len(group), len(group), group[0])) for group in groups]

    def alone(self, case: Case, dtype: str, copying: bool, ranks: int) -> list[Part]:
        """Each of ``ranks`` in a group of its own, at the local shapes that it has among the others."""
        calls = self._calls(case, dtype, copying, 1, self.size, 0)
        return [Part((rank,), calls) for rank in range(ranks)]

    def _is_due(self, case: Case, layer: str, turn: int, in_turn: bool, sizes: Sequence[int]) -> bool:
        """A survey spreads the cases over the dtypes and sizes. Only the basic operators get nearly all of them."""
        if self._options.survey and not self._fusion.basic:
            is_sampled = not case.once and (case.is_key or (turn + len(self.spec.name)) % 8 == 0)
            return in_turn and (case.name == "tails" or (is_sampled and layer == "fused" and self.size == min(sizes)))
        if turn == 0:
            return in_turn or not case.once
        if case.groups or case.least_ranks > 1 or case.name == "standards":
            return self.size == max(sizes) and (in_turn or case.name == "standards")
        return in_turn and self.size == sizes[turn % len(sizes)]

    def _cases(self) -> Iterator[Case]:
        fusion, declared, traits = self._fusion, self.declared, traits_of(self.spec)
        schemes = declared.schemes if fusion.quantised else []
        usual = schemes[0] if schemes else None
        terms = tuple(each.name for each in fusion.operands if each.optional)
        terms = tuple(name for name in terms if name in declared.keywords or not fusion.inputs)
        for place, shape in enumerate(self._declared_shapes(self.size)):
            name, scenario = "x".join(map(str, shape.values())), scenarios.placement_and_rounding
            yield Case(name, "", scenario, LAYERS, (place, place), scheme=usual)
        for shape in (shape for shape in declared.shapes if shape not in self._declared_shapes(self.size)):
            unfit = f"a shape in SHAPES does not divide among {self.size} ranks"
            yield Case("x".join(map(str, shape.values())), "", scenarios.one_pass, LAYERS, skipped=unfit)
        for case in CASES:
            if case is SCHEME:
                for each in schemes:
                    shapes = ("blocks", "blocks") if each.block_size == 128 else case.shapes
                    yield replace(case, name=each.name, scheme=each, shapes=shapes)
            elif case is KEYWORD:
                for name in (*terms, *fusion.options):
                    fix = _BIAS_FIX if name in terms else None
                    yield replace(case, name=name, scheme=usual, keywords=(name,), fix=fix)
            elif (
                traits.issuperset(case.needs.split())
                and SHAPES[fusion.sizes].keys() >= set(case.shapes)
                and self.size >= (3 if case.groups else case.least_ranks)
                and not (declared.shapes and case.name in case.shapes)
            ):
                takes_terms = case.is_backward and case.scenario is not scenarios.backward_accumulation
                keywords = tuple(name for name in terms if takes_terms and name in declared.keywords)
                yield replace(case, scheme=usual, keywords=keywords)

    def _ruled_out(self, case: Case) -> str | None:
        declared = self.declared
        if declared.shapes and not self._declared_shapes(self.size):
            return f"no shape in SHAPES divides among {self.size} ranks"
        for name in (*case.keywords, *["block_size"] * bool(case.scheme and case.scheme.block_size)):
            if name not in declared.keywords:
                return f"custom_op takes no keyword {name}"
        for flag in case.unless.split():
            if reason := (
                self._options.standard and _BY_STANDARD if flag == "--standard" else declared.rules_out(flag)
            ):
                return reason
        if case.groups and (reason := declared.rules_out("SUBGROUPS")):
            return reason
        if case.groups and not self._sub_groups(case):
            return f"no sub-group has a size in {NAME}" if declared.world_sizes else "no shape fits a sub-group"
        return None

    def _sub_groups(self, case: Case) -> list[tuple[int, ...]]:
        """A mesh gives a rank both kinds, of one size. None has a single rank, since a kernel may need peers."""
        ranks, half, declared = tuple(range(self.size)), (self.size + 1) // 2, self.declared
        groups = [ranks[:half], ranks[half:]] if case.groups == "neighbours" else [ranks[::2], ranks[1::2]]
        groups = [group for group in groups if len(group) > 1 and declared.takes(len(group))]
        return [group for group in groups if self._declared_shapes(len(group)) or not declared.shapes]

    def _declared_shapes(self, ranks: int) -> list[dict[str, int]]:
        whole = self._fusion.scattered if self._fusion.basic else None
        return [shape for shape in self.declared.shapes if whole is None or shape[whole] % ranks == 0]

    def _calls(self, case: Case, dtype: str, copying: bool, ranks: int, among: int, salt: int) -> list[Call]:
        values = Values(self._options.seed, case.name, dtype, copying, ranks, among, salt)
        terms = [each.name for each in self._fusion.with_role(Role.TERM)]
        keywords = [name for name in case.keywords if not (copying and name in terms)]  # a bias is computation
        rest = self.declared, copying, case.scheme, case.routing, keywords, self._options.standard is not None
        sizes = (self._sizes(case, shape, ranks, among) for shape in case.shapes)
        calls = case.scenario(
            *(Draw(self.spec, own, ranks, DTYPES[dtype], values, *rest, case.choices) for own in sizes)
        )
        return [replace(call, grad_outputs=None) if case.forward_only else call for call in calls]

    def _sizes(self, case: Case, shape: str | int, ranks: int, among: int) -> dict[str, int]:
        fusion, declared = self._fusion, self.declared
        if declared.shapes:
            usable = self._declared_shapes(among)
            sizes = dict(usable[(shape if isinstance(shape, int) else shape == "other") % len(usable)])
            blocks = 1 if fusion.basic else ranks
        else:
            table = SHAPES[fusion.sizes] | (INTERPRETED_SHAPES[fusion.sizes] if declared.interpreted else {})
            lengths = {dim: case.choices.get(dim, own) for dim, own in zip(fusion.sizes, table[str(shape)])}
            least = declared.least | ({"n": declared.least.get("k", 0)} if case.is_backward else {})  # k of backward
            lengths = {
                dim: own + least[dim] * (0 < own < least[dim]) if dim in least else own for dim, own in lengths.items()
            }
            sizes, blocks = {dim: self._allowed(dim, own, among) for dim, own in lengths.items()}, among
        if fusion.scattered:
            sizes[fusion.scattered] *= blocks
        batch = case.batch or (2 if fusion.always_batched else None)
        return sizes | ({"b": batch} if batch else {})

    def _allowed(self, dim: str, length: int, ranks: int) -> int:
        multiple, largest = self.declared.multiple_of.get(dim, 1), self.declared.largest.get(dim)
        if largest is not None:
            length = min(
                length, max(largest // (ranks if dim == self._fusion.scattered else 1) // multiple, 1) * multiple
            )
        return rounded_up(length, multiple)
