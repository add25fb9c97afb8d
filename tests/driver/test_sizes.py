"""The native evaluator of size programs, against Python's own arithmetic."""

import math
import random

import pytest

from tilewright.runtime.plan.sizes import OPERATIONS, SizeEvaluator, SizeProgram, SizeRead

UNARY = {"not_", "abs", "floor", "ceil", "trunc", "round", "sqrt", "float"}
LEAST, MOST = -(2**63), 2**63 - 1
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 63, 64, -64, 2**31, 3037000500, 2**53, 2**53 + 1, -(2**62), MOST, LEAST]
FLOATS = [
    0.0,
    0.1,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    3.0,
    -7.0,
    1e-300,
    2.0**53,
    2.0**63,
    -(2.0**63),
    1e300,
    math.inf,
    math.nan,
]


def applied(name, operands):
    """Return Python's result, or None where a size program must refuse."""
    are_integers = all(isinstance(operand, int) for operand in operands)
    if are_integers and name == "pow" and abs(operands[0]) > 1 and operands[1] > 64:
        return None  # Python would fill the memory
    if are_integers and name == "truediv" and max(map(abs, operands)) > 2**53:
        return None
    try:
        result = OPERATIONS[name](*operands)
    except (ArithmeticError, TypeError, ValueError):
        return None
    return None if isinstance(result, complex) or (isinstance(result, int) and not LEAST <= result <= MOST) else result


def program(read_count, literals, operations, conditions=(), numbers=()):
    return SizeEvaluator(
        SizeProgram([SizeRead(i) for i in range(read_count)], literals, operations, conditions, numbers)
    )


def assert_last_register(values, literals, operations, expected):
    """An integer is read as a number. A float cannot be one, so it is compared within the program."""
    last = len(values) + len(literals) + len(operations) - 1
    case = values, literals, operations, expected
    if isinstance(expected, float):
        assert program(len(values), literals, operations, numbers=[last]).evaluate(values) is None, case
        # The literal for the expected value comes last, which moves the operations' registers up by one.
        first = len(values) + len(literals)
        moved = [(name, [r + 1 if r >= first else r for r in operands]) for name, operands in operations]
        comparison = ("ne", [last + 1, last + 1]) if math.isnan(expected) else ("eq", [last + 1, first])
        evaluator = program(len(values), [*literals, expected], [*moved, comparison], numbers=[last + 2])
        assert list(evaluator.evaluate(values)) == [1], case
    elif expected is None:
        assert program(len(values), literals, operations).evaluate(values) is None, case
    else:
        assert list(program(len(values), literals, operations, numbers=[last]).evaluate(values)) == [expected], case


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_is_pythons_at_the_edges(name):
    edges = INTEGERS + FLOATS
    for operands in [[a] for a in edges] if name in UNARY else [[a, b] for a in edges for b in edges]:
        assert_last_register([], operands, [(name, list(range(len(operands))))], applied(name, operands))


def test_random_programs_give_pythons_results():
    generator, refused = random.Random(0), 0
    for _ in range(3000):
        values = [generator.randint(-(2 ** generator.randint(1, 40)), 2 ** generator.randint(1, 40)) for _ in range(3)]
        literals = [generator.randint(-9, 9), generator.choice(INTEGERS), generator.uniform(-9, 9)]
        registers, operations = [*values, *literals], []
        while len(operations) < 6 and registers[-1] is not None:
            name = generator.choice(list(OPERATIONS))
            operands = generator.choices(range(len(registers)), k=1 if name in UNARY else 2)
            operations.append((name, operands))
            registers.append(applied(name, [registers[index] for index in operands]))
        refused += registers[-1] is None
        assert_last_register(values, literals, operations, registers[-1])
    assert 300 < refused < 2000


def test_a_false_condition_refuses():
    below_ten = program(1, [10], [("lt", [0, 1])], conditions=[2], numbers=[0, 1, 0])
    assert list(below_ten.evaluate([9])) == [9, 10, 9]
    assert below_ten.evaluate([10]) is None
    assert below_ten.evaluate([LEAST - 1]) is None


def test_a_literal_of_more_than_64_bits_can_only_be_compared():
    comparisons = [("lt", [0, 1]), ("eq", [0, 1]), ("le", [0, 2])]
    assert list(program(1, [MOST + 1, LEAST - 1], comparisons, numbers=[3, 4, 5]).evaluate([MOST])) == [1, 0, 0]
    assert program(1, [MOST + 1], [("mod", [0, 1])]).evaluate([5]) is None
