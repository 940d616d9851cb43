"""Reads as much of C++ as llama.cpp's loading functions use: blocks, conditions, loops and arithmetic."""

import ast
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

OPENING, CLOSING = "([{", ")]}"
OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "//", ast.Mod: "%"}
#: `a` and `b` are the operands.
TESTS = {
    ast.Eq: "{a} {b} ==",
    ast.NotEq: "{a} {b} == not",
    ast.Lt: "{a} {b} <",
    ast.Gt: "{b} {a} <",
    ast.LtE: "{b} {a} < not",
    ast.GtE: "{a} {b} < not",
}


@dataclass
class Statement:
    #: `if`, `for`, `lambda`, `block` or `simple`.
    kind: str
    #: The condition, the loop's header, the lambda's name, or all of a simple statement.
    text: str
    body: list["Statement"] = field(default_factory=list)
    otherwise: list["Statement"] = field(default_factory=list)


def without_comments(source: str) -> str:
    tokens = r'"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'|//[^\n]*|/\*.*?\*/'
    return re.sub(tokens, lambda it: "" if it[0][0] == "/" else it[0], source, flags=re.DOTALL)


def outside_brackets(text: str, start: int = 0) -> Iterator[int]:
    """The positions of the characters at which no bracket is open, closing brackets included."""
    depth = 0
    for found in re.compile(r'"(?:\\.|[^"\\])*"|.', re.DOTALL).finditer(text, start):
        depth += (found[0] in OPENING) - (found[0] in CLOSING)
        if depth == 0:
            yield found.start()


def enclosed(text: str, start: int) -> tuple[str, str]:
    """What is in the bracket that opens at `start`, and what follows it."""
    end = next(outside_brackets(text, start))
    return text[start + 1 : end], text[end + 1 :].lstrip()


def arguments(text: str) -> list[str]:
    commas = [-1, *(at for at in outside_brackets(text) if text[at] == ","), len(text)]
    return [text[start + 1 : end].strip() for start, end in itertools.pairwise(commas)]


def calls(text: str, name: str) -> Iterator[list[str]]:
    for found in re.finditer(rf"\b{name}\s*\(", text):
        yield arguments(enclosed(text, found.end() - 1)[0])


def function_body(source: str, name: str) -> str | None:
    found = re.search(rf"\b{name}\([^{{;]*\{{", source)
    return enclosed(source, found.end() - 1)[0] if found else None


def statements(text: str) -> list[Statement]:
    found = []
    while text := text.strip():
        statement, text = first_statement(text)
        found.append(statement)
    return found


def first_statement(text: str) -> tuple[Statement, str]:
    if text.startswith("{"):
        inside, rest = enclosed(text, 0)
        return Statement("block", "", statements(inside)), rest
    if found := re.match(r"(if|for|switch)\s*\(", text):
        header, rest = enclosed(text, found.end() - 1)
        body, rest = first_statement(rest)
        statement = Statement(
            "for" if found[1] == "for" else "if", header, body.body if body.kind == "block" else [body]
        )
        if found[1] == "if" and re.match(r"else\b", rest):
            otherwise, rest = first_statement(rest[4:].lstrip())
            statement.otherwise = [otherwise]
        return statement, rest
    end = next((at for at in outside_brackets(text) if text[at] == ";"), len(text))
    whole, rest = " ".join(text[:end].split()), text[end + 1 :].lstrip()
    if found := re.match(r"(?:const )?auto (\w+) = \[[^{]*\{", whole):
        return Statement("lambda", found[1], statements(enclosed(whole, found.end() - 1)[0])), rest
    return Statement("simple", whole), rest


def postfix(expression: str, meaning: Callable[[str], str]) -> str:
    """The expression as one of samemodel's formulas. `meaning` gives that of each name or call."""
    text = re.sub(r"\((?:int|u?int\d+_t|size_t)\)|static_cast<\w+>", "", expression)
    text = re.sub(r"!(?!=)", " not ", text).replace("&&", " and ").replace("||", " or ")
    try:
        return of_node(ast.parse(conditional(" ".join(text.split())), mode="eval").body, meaning)
    except (SyntaxError, StopIteration):
        return "?"


def conditional(text: str) -> str:
    """With each `a ? b : c` in Python's order."""
    marks = [at for at in outside_brackets(text) if text[at] in "?:"]
    if marks and text[marks[0]] == "?":
        depths = itertools.accumulate(1 if text[at] == "?" else -1 for at in marks)
        colon = next(at for at, depth in zip(marks, depths, strict=True) if depth == 0)
        test, then, otherwise = map(conditional, (text[: marks[0]], text[marks[0] + 1 : colon], text[colon + 1 :]))
        return f"(({then}) if ({test}) else ({otherwise}))"
    if "?" not in text or "(" not in text:
        return text
    inside, rest = enclosed(text, start := text.index("("))
    return f"{text[:start]}({conditional(inside)}) {conditional(rest)}"


def of_node(node: ast.expr, meaning: Callable[[str], str]) -> str:
    match node:
        case ast.Constant(value=int(number)):
            return str(number)
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            return f"{of_node(left, meaning)} {of_node(right, meaning)} {OPERATORS[type(operator)]}"
        case ast.Compare(left, [test], [right]) if type(test) in TESTS:
            return TESTS[type(test)].format(a=of_node(left, meaning), b=of_node(right, meaning))
        case ast.IfExp(test, then, otherwise):
            return " ".join([*(of_node(it, meaning) for it in (test, then, otherwise)), "if"])
        case ast.UnaryOp(ast.Not(), operand):
            return f"{of_node(operand, meaning)} not"
        case ast.BoolOp(operator, [first, *rest]):
            flip = "bool" if isinstance(operator, ast.And) else "not"
            others = (f"{of_node(it, meaning)} {flip} and" for it in rest)
            return " ".join([of_node(first, meaning), flip, *others, flip])
    return meaning(ast.unparse(node))
