"""A notebook's parameters: declared by its `parameters` cell, and read as people type them."""

import ast
import builtins
import difflib
import re
import types
import typing
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import pydantic
import yaml

from warpbook.bench.harness.data import VectorFile

COMMON: dict[str, Any] = {"device": str | None, "out": str | None, "trials": pydantic.PositiveInt | None}
INJECTED = "# Parameters\n"  # how papermill starts the cell that it adds
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


class _TypeNames(dict[str, Any]):
    """What an annotation may name, so that it can be read without running the notebook."""

    def __missing__(self, name: str) -> Any:
        bench = types.SimpleNamespace(VectorFile=VectorFile)
        modules = types.SimpleNamespace(bench=bench, typing=typing, pydantic=pydantic)
        for source in (builtins, typing, bench, modules, pydantic):
            if hasattr(source, name):
                return getattr(source, name)
        raise KeyError(name)


def declared_in(cell: str, earlier: Sequence[str] = ()) -> dict[str, Any]:
    """The type of each name that a cell assigns: its annotation, else the type of its default.

    An annotation may use an alias from the `earlier` cells, such as `Metric = Literal["l2", "cosine"]`.
    """
    names = _TypeNames()
    for node in (node for source in earlier for node in _statements(source)):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Subscript() | ast.BinOp(op=ast.BitOr())):
                names[name] = _evaluate(node.value, names)
    declared: dict[str, Any] = {}
    for node in _statements(cell):
        match node:
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=None)):
                declared[name] = _evaluate(node.annotation, names) | None
            case ast.AnnAssign(target=ast.Name(id=name)):
                declared[name] = _evaluate(node.annotation, names)
            case ast.Assign(targets=[ast.Name(id=name)]):
                declared[name] = COMMON.get(name) or _type_of(node.value)
    return declared


def _statements(cell: str) -> list[ast.stmt]:
    try:
        return ast.parse(re.sub(r"(?m)^[%!].*", "", cell)).body
    except SyntaxError:
        return []


def _evaluate(annotation: ast.expr, names: _TypeNames) -> Any:
    try:
        return eval(ast.unparse(annotation), {}, names)
    except (NameError, AttributeError, TypeError):  # a type that only the running notebook knows
        return Any


def _type_of(default: ast.expr) -> Any:
    match default:
        case ast.Constant(value=value) if value is not None:
            return type(value)
        case ast.List(elts=items):
            kinds = {_type_of(item) for item in items}
            return types.GenericAlias(list, kinds.pop() if len(kinds) == 1 else Any)
    return Any


def in_history(cells: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """From the cells that a kernel has run: the declared types, and the names that papermill passed.

    A kernel never sees tags. The parameters are in the cell before papermill's, or else in the latest
    cell that holds only assignments, some of them annotated.
    """
    for position in reversed(range(len(cells))):
        nodes = _statements(cells[position])
        if not all(isinstance(node, ast.AnnAssign | ast.Assign) for node in nodes):
            continue
        if any(isinstance(node, ast.AnnAssign) for node in nodes):
            return declared_in(cells[position], cells[:position]), []
        if cells[position].startswith(INJECTED) and position:
            return declared_in(cells[position - 1], cells[: position - 1]), list(declared_in(cells[position]))
    return {}, []


class _Loader(yaml.SafeLoader):
    """YAML without its silent readings: 0100 as octal, 1:30 in base 60, and the last of a repeated key."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if re.match(r"[+-]?0[\d_]+$|.*:", node.value):
            return node.value  # the parameter's type says what it means
        return self.construct_yaml_int(node) if node.tag.endswith(":int") else self.construct_yaml_float(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise ValueError(f"{name!r:.60} is given twice, on lines {lines[name]} and {line}")
            lines[name] = line
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def read_file(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if values is not None and not isinstance(values, dict):
        raise ValueError(f"{path} must hold lines of `name: value`, got {values!r:.60}")
    return {str(name): value for name, value in (values or {}).items()}


def unknown(what: str, name: str, known: Iterable[str]) -> ValueError:
    choices = sorted(known)
    close = difflib.get_close_matches(name.lower().replace("-", "_"), choices, n=1, cutoff=0.5)
    hint = f"did you mean {close[0]!r}? " if close else ""
    return ValueError(f"unknown {what} {name!r}; {hint}choose from: {', '.join(choices) or 'none'}")


def validate(values: Mapping[str, Any], declared: Mapping[str, Any]) -> dict[str, Any]:
    """The values in their declared types. Every notebook also takes the COMMON parameters."""
    declared = COMMON | dict(declared)
    for name in values:
        if name not in declared:
            raise unknown("parameter", name, declared)
    checked = {}
    for name, value in values.items():
        try:
            checked[name] = _convert(value, declared[name])
        except ValueError as error:
            raise ValueError(f"parameter {name} = {value!r:.80}: {error}") from None
    return checked


def _convert(value: Any, kind: Any) -> Any:
    try:
        return pydantic.TypeAdapter(kind).validate_python(_respelled(value, kind))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        raise ValueError(f"{problem['input']!r:.60} {message}" if problem["loc"] else message) from None


def _respelled(value: Any, kind: Any) -> Any:
    """Respells a value for pydantic: 1e6 as an int, FLOAT32 in lower case, `1,10` as a list."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        return _respelled(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return _first_that_fits(value, arguments)
    if origin is Literal:
        spelt = str(_number(value)).strip().casefold()
        return next((choice for choice in arguments if str(choice).casefold() == spelt), value)
    if origin in (list, tuple):
        items = _items(value)
        if split := [item for item in items[1:] if isinstance(item, str) and re.fullmatch(r"0\d\d", item)]:
            raise ValueError(f"its item {split[0]} looks like part of a number; write thousands as in 1_000")
        if origin is list and arguments and get_origin(arguments[0]) is tuple and _is_flat(items):
            items = [items]  # one shape, where a list of them was expected
        positional = origin is tuple and len(arguments) == len(items) and ... not in arguments
        kinds = arguments if positional else (arguments[:1] or (Any,)) * len(items)
        return [_respelled(item, item_kind) for item, item_kind in zip(items, kinds, strict=True)]
    if origin is dict:
        mapping = _parse(value) if isinstance(value, str) else value
        if isinstance(mapping, dict):
            key_kind, item_kind = arguments or (Any, Any)
            return {_respelled(k, key_kind): _respelled(v, item_kind) for k, v in mapping.items()}
    if origin in (int, float) and isinstance(value, bool):
        raise ValueError("should be a number")
    if origin is str and isinstance(value, int | float | Path):
        return str(value)
    return _number(value) if origin in (int, float, Any) else value


def _first_that_fits(value: Any, kinds: Sequence[Any]) -> Any:
    if type(None) in kinds and str(value).casefold() in ("none", "null", ""):
        return None
    errors = []
    for kind in kinds:
        try:
            return _convert(value, kind)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _items(value: Any) -> list[Any]:
    if value is None or value == "":
        raise ValueError("needs a value; [] is an empty list")
    if isinstance(value, str):
        text = value.strip()
        if _THOUSANDS.fullmatch(text) and not all(map(_is_usual_size, text.split(","))):
            raise ValueError(f"{text} may be one number or a list; write {text.replace(',', '_')} or [{text}]")
        if not text.startswith(("[", "(", "{")):
            return [item for item in re.split(r"\s*,\s*|(?<=\d) +(?=\d)", text) if item]
        text = text.translate(str.maketrans("()", "[]"))
        value = _parse(text if text.startswith("[") else f"[{text}]")
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _is_usual_size(item: str) -> bool:
    """Nobody means one number by 64,128 or 384,768 or 10,100."""
    return item[0] != "0" and (int(item) % 32 == 0 or int(item) in (1, 2, 4, 8, 10, 16, 100))


def _is_flat(items: list[Any]) -> bool:
    return bool(items) and not any(isinstance(item, list | tuple) for item in items)


def _parse(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:
        raise ValueError("should read like [1, 2] or {name: 1}") from None


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if power := re.fullmatch(r"\s*(\d{1,3})\s*(?:\*\*|\^)\s*(\d{1,2})\s*", value):
        return int(power[1]) ** int(power[2])
    try:
        number = Decimal(value.replace(",", "") if _THOUSANDS.fullmatch(value) else value)
    except InvalidOperation:
        return value
    if not number.is_finite() or number.adjusted() > 300:
        return value
    return int(number) if number == number.to_integral_value() else float(number)
