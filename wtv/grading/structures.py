"""Whether two values that were read are the same: lists, tuples, equations and sets of reals."""

import re
from dataclasses import replace
from typing import Any

import sympy

from wtv.grading.formulas import NotUnderstood
from wtv.grading.notation import split, squeeze, unwrap
from wtv.grading.scalars import (
    INTEGER_NAMES,
    Scalar,
    all_of,
    any_of,
    fingerprint,
    read_scalar,
    same_scalar,
)
from wtv.grading.values import Group, Named, Region, Relation, Value, as_region, relation

_UNORDERED = ("", "{}")


def same(a: Value, b: Value) -> bool | None:
    """`a` is the reference's part and `b` the answer's."""
    if isinstance(a, Relation) or isinstance(b, Relation):
        return _same_relation(a, b)
    if isinstance(a, Named) and isinstance(b, Named):
        return _same_named(a, b)
    if isinstance(a, Region) or isinstance(b, Region):
        return _same_region(a, b)
    if isinstance(a, Named) and not _has_names(b):
        return same(a.value, b)
    if isinstance(b, Named) and not _has_names(a):
        return same(a, b.value)
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return same_scalar(a, b)
    if isinstance(a, Scalar) and len({getattr(n, "unit", "") for n in _as_group(b).items}) > 1:
        return None  # `4 goats and 7 hens` may be its parts, and `2 hours, or 120` says it twice
    return _same_group(_as_group(a), _as_group(b))


def _has_names(value: Value) -> bool:
    return isinstance(value, Group) and any(isinstance(item, Named) for item in value.items)


def _as_group(value: Value) -> Group:
    if isinstance(value, Named) and isinstance(value.value, Group):
        names, group = split((unwrap(value.name) or ("", ""))[1], ",")[0], value.value
        if group.brackets == "()" and len(names) == len(group.items):  # (x, y) = (1, 2)
            return Group(tuple(map(Named, names, group.items)), "")
        return group if group.brackets in _UNORDERED else Group((value,), "")
    return value if isinstance(value, Group) else Group((value,), "")


def _same_named(a: Named, b: Named) -> bool | None:
    if squeeze(a.name) == squeeze(b.name):
        return same(a.value, b.value)
    if isinstance(a.value, Scalar) and isinstance(b.value, Scalar):
        ours, theirs = (re.fullmatch(r"(\w) ?[(_]([a-z])\)?", side.name) for side in (a, b))
        if ours and theirs and ours[1] == theirs[1]:  # f(x) = 2x and f(n) = 2n
            renamed = b.value.value.subs(sympy.Symbol(theirs[2]), sympy.Symbol(ours[2]))
            return same_scalar(a.value, replace(b.value, value=renamed, others=()))
        # y = 2x and f(x) = 2x, or a_n = 2n and f(n) = 2n, name one function.
        named = ours or theirs
        if named and {a.name, b.name} - {"y"} <= {match[0] for match in (ours, theirs) if match}:
            depends = sympy.Symbol(named[2]) in a.value.value.free_symbols
            return (depends and same_scalar(a.value, b.value)) or None
        if _same_relation(a, b):  # y = 2x and x = y/2
            return True
    # Under two names, equal values prove little, and different ones may be different things.
    return None


def _as_relation(value: Value) -> Relation | None:
    if isinstance(value, Named) and isinstance(value.value, Scalar):
        try:
            return relation(read_scalar(value.name), "=", value.value)
        except NotUnderstood:
            return None
    return value if isinstance(value, Relation) else None


def _same_relation(first: Value, second: Value) -> bool | None:
    """True if one is a multiple of the other; false only for linear ones in the same letters."""
    a, b = _as_relation(first), _as_relation(second)
    if not a or not b or a.difference.free_symbols != b.difference.free_symbols:
        return None
    ratio = sympy.simplify(a.difference / b.difference)
    if ratio.is_number and ratio.is_finite and ratio != 0:
        return a.sign == b.sign and bool(a.sign in ("=", r"\ne") or ratio.is_positive)
    letters = a.difference.free_symbols
    if not (a.exact and b.exact and letters) or {s.name for s in letters} & INTEGER_NAMES:
        return None
    polynomials = [side.difference.as_poly(*letters) for side in (a, b)]
    if any(polynomial is None for polynomial in polynomials):
        return None
    degrees = {polynomial.total_degree() for polynomial in polynomials}
    return False if degrees == {1} or (degrees == {2} and {a.sign, b.sign} == {"="}) else None


def _same_group(a: Group, b: Group) -> bool | None:
    for group, other, flip in ((a, b, False), (b, a, True)):
        if _is_record(group) and _is_record(other):
            break
        # One tuple against a list of tuples, and x = 1, y = 2 against (1, 2).
        nested = any(isinstance(bare(item), Group) for item in other.items)
        if nested and other.brackets in _UNORDERED and _is_single(group):
            pair = (Group((group,), ""), other)
            return _same_members(*(pair[::-1] if flip else pair))
    if _is_record(a) and _is_record(b):
        return _same_record(a, b)
    ordered = [side.brackets not in _UNORDERED or _is_record(side) for side in (a, b)]
    if not all(ordered) and any(map(_is_roots, (a, b))):
        return _same_members(a, b)
    if not any(ordered):
        return _same_members(a, b)
    if len(a.items) != len(b.items):
        # A record may name more than was asked for, and [1, 3] may be the integers 1, 2, 3.
        loose = (
            _is_record(a)
            or _is_record(b)
            or ("[]" in (a.brackets, b.brackets) and not all(ordered))
        )
        return None if loose else False
    verdict = all_of([same(x, y) for x, y in zip(a.items, b.items, strict=True)])
    if ":" in (a.brackets, b.brackets):
        return verdict if a.brackets == b.brackets else None
    written = [side.brackets for side in (a, b) if side.brackets not in _UNORDERED]
    if len(written) == 2:
        interval = len(a.items) == 2 and a.brackets != b.brackets and "matrix" not in written
        return False if interval and not _open_at_infinity(a, b) else verdict
    if verdict and "{}" not in (a.brackets, b.brackets) and set(written) <= {"()"}:
        return True
    return False if _same_members(a, b) is False else None


def bare(value: Value) -> Value:
    return value.value if isinstance(value, Named) else value


def _is_record(group: Group) -> bool:
    """`x = 1, y = 2`: values under different names. `x_1 = 1, x_2 = 2` counts too."""
    names = [squeeze(item.name) for item in group.items if isinstance(item, Named)]
    return 1 < len(group.items) == len(set(names))


def _is_roots(group: Group) -> bool:
    """`x_1 = 1, x_2 = 2`: the roots of an equation have no agreed order."""
    names = [item.name for item in group.items if isinstance(item, Named)]
    return _is_record(group) and all(re.fullmatch(r"[txyz]_\d", name) for name in names)


def _is_single(group: Group) -> bool:
    flat = not any(isinstance(bare(item), Group) for item in group.items)
    return flat and (group.brackets not in _UNORDERED or _is_record(group))


def _same_record(a: Group, b: Group) -> bool | None:
    ours, theirs = (
        {squeeze(item.name): item.value for item in side.items if isinstance(item, Named)}
        for side in (a, b)
    )
    if ours.keys() != theirs.keys():
        return None
    verdict = all_of([same(ours[name], theirs[name]) for name in ours])
    if verdict is False and _is_roots(a):
        values = [Group(tuple(side.values()), "") for side in (ours, theirs)]
        return False if _same_members(*values) is False else None
    return verdict


def _open_at_infinity(a: Group, b: Group) -> bool:
    """Whether two intervals' brackets differ only at an infinite end."""
    return all(
        ours == theirs or (isinstance(end, Scalar) and bool(end.value.doit().is_infinite))
        for ours, theirs, end in zip(a.brackets, b.brackets, a.items, strict=True)
    )


def _same_members(a: Group, b: Group) -> bool | None:
    table = [[same(x, y) for y in b.items] for x in a.items]
    free = set(range(len(b.items)))
    for row in table:
        free.discard(next((column for column in sorted(free) if row[column]), -1))
    if not free and len(a.items) == len(b.items):
        return True
    columns = [[row[column] for row in table] for column in range(len(b.items))]
    if not any(any_of(line) is False for line in (*table, *columns)):
        return None
    # One formula with a free constant can stand for several listed cases.
    families = len(a.items) != len(b.items) and any(None in row for row in table)
    return None if families else False


def _same_region(first: Value, second: Value) -> bool | None:
    a, b = as_region(first), as_region(second)
    if a.variable and b.variable and a.variable != b.variable:
        return None
    verdict = _same_pieces(a.members, b.members, a.slack, b.slack)
    if verdict is not False:
        return verdict
    # The problem may have said that the unknown is positive or whole, or asked for the bound.
    for region, other in ((a, b), (b, a)):
        finite = isinstance(other.members, sympy.FiniteSet)
        if finite and len(other.members) == 1 and other.members.is_subset(region.members.boundary):
            return None
        if region.variable and region.members.inf == -sympy.oo:
            for floor in (sympy.Interval.open(0, sympy.oo), sympy.Interval(0, sympy.oo)):
                if region.members & floor == other.members:
                    return None
        whole = finite or region.variable in INTEGER_NAMES
        if whole and _same_integers(region.members, other.members):
            return None
    return False


def _same_integers(a: Any, b: Any) -> bool:
    ends = {end for members in (a, b) for piece in _pieces(members) for end in piece[:2]}
    near = {int(end) + step for end in ends if end.is_finite for step in (-1, 0, 1)}
    inside = [[bool(members.contains(n)) for n in near if n > 0] for members in (a, b)]
    return inside[0] == inside[1] and any(inside[0])


def _pieces(members: Any) -> list[tuple[Any, Any, bool, bool]]:
    """(low, high, open below, open above) of each interval and point, from left to right."""
    pieces = []
    for part in members.args if isinstance(members, sympy.Union) else [members]:
        if isinstance(part, sympy.Interval):
            pieces.append((part.start, part.end, bool(part.left_open), bool(part.right_open)))
        elif isinstance(part, sympy.FiniteSet) or part == sympy.EmptySet:
            pieces += [(point, point, False, False) for point in part]
        else:
            raise NotUnderstood
    return sorted(pieces, key=lambda piece: piece[0].evalf())


def _same_pieces(a: Any, b: Any, our_slack: float, their_slack: float) -> bool | None:
    ours, theirs = _pieces(a), _pieces(b)
    if [piece[2:] for piece in ours] != [piece[2:] for piece in theirs]:
        return False
    return all_of(
        [
            same_scalar(Scalar(x[end], our_slack), Scalar(y[end], their_slack))
            for x, y in zip(ours, theirs, strict=True)
            for end in (0, 1)
        ]
    )


def same_in_order(a: Value, b: Value) -> bool | None:
    """The reference `a` is a list whose order counts, in whatever brackets the answer has."""
    if not isinstance(a, Group):
        return same(a, b)
    items = _as_group(b).items
    if len(items) != len(a.items):
        return False if all(isinstance(item, Scalar | Group) for item in items) else None
    verdict = all_of([same_in_order(x, y) for x, y in zip(a.items, items, strict=True)])
    is_set = _as_group(b).brackets == "{}" or _is_record(_as_group(b))
    if verdict is False and is_set:
        return False if _same_members(a, _as_group(b)) is False else None
    return verdict


def canonical(value: Value) -> str:
    """Text that equal values share."""
    if isinstance(value, Scalar):
        return fingerprint(value)
    if isinstance(value, Named):
        return canonical(value.value)
    if isinstance(value, Group):
        keys = [canonical(item) for item in value.items]
        if value.brackets in _UNORDERED and not _is_record(value):
            return ", ".join(sorted(keys))
        opening, closing = value.brackets[:1] or "(", value.brackets[1:2] or ")"
        return opening + ", ".join(keys) + closing
    return str(value.members if isinstance(value, Region) else (value.difference, value.sign))
