"""Writes new values into a submission's text and changes no other byte. The result is checked before it is saved."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import libcst as cst

from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.leaderboard.literals import Span
from autotune.leaderboard.opening import Opened
from autotune.leaderboard.probing import why_not_as_meant
from autotune.leaderboard.submission import Edits, Key, Submission, is_same, written_key
from autotune.leaderboard.tables import as_key

_Gap = cst.BaseParenthesizableWhitespace


def proven(opened: Opened, edits: Edits) -> Document:
    """The file with the edits written. If it can be watched, it is seen to launch what they were meant to."""
    submission, watch = opened.submission, opened.watch
    document = rewritten(submission, edits)
    if watch and document is not submission.original:
        seen, meant = watch.as_written(document), watch.edited(submission, edits)
        differing = next((shape for shape in submission.findings.own if seen[shape] != meant[shape]), None)
        why = (
            f"it launches something else for {differing}"
            if differing
            else why_not_as_meant(submission, edits, seen, {}, submission.findings.own)
        )
        if why:
            raise InputError(f"nothing was saved, since with the new values in {submission.path} {why}")
    return document


def rewritten(submission: Submission, edits: Edits) -> Document:
    """The file with the edits made. It is read back, and its code must be unchanged."""
    document, wanted = submission.document, submission.edited_values(edits)
    if not wanted:
        return submission.original
    literals = {submission.literals[name].span: value for name, value in wanted.items() if name in submission.literals}
    code = _with_literals(document, literals)
    if tables := [name for name in wanted if name not in submission.literals]:
        code = _with_tables(submission, code, tables, edits)
    found = replace(submission, document=Document(document.path, document.preamble + code))
    if found.fingerprint != submission.fingerprint or not all(is_same(found.value(n), v) for n, v in wanted.items()):
        raise InputError(f"the new values of {document.path} did not read back as written, so nothing was saved")
    return found.document


def _with_literals(document: Document, values: Mapping[Span, Any]) -> str:
    """The text after the preamble, with these literals replaced. The tree's columns count bytes."""
    code = document.text[len(document.preamble) :].encode()
    starts = [0, *itertools.accumulate(map(len, code.splitlines(keepends=True)))]
    first_line = 1 + len(re.findall(r"\r\n?|\n", document.preamble))
    for (line, column, end_line, end_column), value in sorted(values.items(), reverse=True):
        start, end = starts[line - first_line] + column, starts[end_line - first_line] + end_column
        text = repr(value) if code[start:].startswith(b"'") else _text(value)
        code = code[:start] + text.encode() + code[end:]
    return code.decode()


def _with_tables(submission: Submission, code: str, names: Sequence[str], edits: Edits) -> str:
    try:
        module = cst.parse_module(code)
        if module.code != code:
            raise InputError(
                f"{submission.path} can't be rewritten without changing its white space; check its line ends"
            )
        for name in names:
            node = _assigned(module, name)
            rows = {key: row for (table, key), row in edits.items() if table == name}
            if () in rows:
                new = _updated(node, submission.value(name), rows[()])
            else:
                old = submission.value(name)
                if name not in submission.sets:  # a row that is None already says that there is none
                    rows = {
                        key: row
                        for key, row in rows.items()
                        if row is not None or old.get(written_key(old, key)) is not None
                    }
                new = _with_rows(node, rows, _keys(submission, name), old, name in submission.sets)
            module = cst.ensure_type(module.deep_replace(node, new), cst.Module)
        return module.code
    except cst.ParserSyntaxError as error:
        raise InputError(f"{submission.path} can't be rewritten: {error.message}") from error
    except RecursionError:
        raise InputError(f"{submission.path} can't be rewritten: its code is nested too deeply") from None


def _assigned(module: cst.Module, name: str) -> cst.BaseExpression:
    found = []
    for line in module.body:
        for statement in line.body if isinstance(line, cst.SimpleStatementLine) else ():
            match statement:
                case (
                    cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=target))], value=value)
                    | cst.AnnAssign(target=cst.Name(value=target), value=cst.BaseExpression() as value)
                ) if target == name:
                    found.append(value)
    return found[-1]


def _keys(submission: Submission, name: str) -> list[Any]:
    """The key of each element of a dict or set, in the order written."""
    node = submission.document.assignments[name]
    return [submission.document.evaluate(key) for key in getattr(node, "keys", None) or getattr(node, "elts", ())]


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_text(key)}: {_text(item)}" for key, item in value.items()) + "}"
    return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)


def _updated(node: cst.BaseExpression, old: Any, new: Any) -> cst.BaseExpression:
    """Only the values that differ are replaced, so that a row keeps its layout and its comments."""
    if is_same(old, new):
        return node
    parts = list(getattr(node, "elements", None) or getattr(node, "args", ()))
    is_spelled_out = all(
        getattr(part, "keyword", True) and not isinstance(part, cst.StarredDictElement) for part in parts
    )
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        pairs = [(value, new[key]) for key, value in old.items()]
    elif isinstance(old, list | tuple) and isinstance(new, tuple) and len(old) == len(new):
        pairs = list(zip(old, new, strict=True))
    else:
        pairs = []
    if not pairs or len(parts) != len(pairs) or not is_spelled_out:
        return cst.parse_expression(_text(new))
    parts = [part.with_changes(value=_updated(part.value, *pair)) for part, pair in zip(parts, pairs, strict=True)]
    return node.with_changes(**{"args" if isinstance(node, cst.Call) else "elements": parts})


class _WithoutComments(cst.CSTTransformer):
    """Strips comments from a node, so that a new row can copy its layout."""

    def leave_TrailingWhitespace(
        self, original: cst.CSTNode, updated: cst.TrailingWhitespace
    ) -> cst.TrailingWhitespace:
        return cst.TrailingWhitespace()

    def leave_EmptyLine(self, original: cst.CSTNode, updated: cst.EmptyLine) -> cst.RemovalSentinel:
        return cst.RemovalSentinel.REMOVE


def _plain(node: Any) -> Any:
    return node.visit(_WithoutComments())


def _with_rows(node: Any, rows: Mapping[Key, Any], keys: Sequence[Any], old: Any, is_set: bool) -> cst.BaseExpression:
    if not isinstance(node, cst.Dict | cst.Set):  # set()
        node = cst.Dict([])
    # The gaps are the white space and comments before each element, and before the closing brace.
    elements: list[Any] = list(node.elements)
    gaps: list[_Gap] = [node.lbrace.whitespace_after, *(e.comma.whitespace_after for e in elements[:-1])]
    gaps += [node.rbrace.whitespace_before] if elements else []
    last_comma = elements[-1].comma if elements else cst.MaybeSentinel.DEFAULT
    separator = _plain(gaps[-2]) if elements and _breaks_line(gaps[-2]) else cst.SimpleWhitespace(" ")
    model = (_plain(elements[-1].value), old[keys[-1]]) if elements and not is_set else None

    for index in reversed(range(len(keys))):
        row = rows.get(as_key(keys[index]), ...)
        if row is None:
            del elements[index]
            gaps[index : index + 2] = [_joined(gaps[index], gaps[index + 1], is_first=index == 0 and bool(elements))]
        elif row is not ... and not is_set and keys[index] not in keys[index + 1 :]:
            elements[index] = elements[index].with_changes(value=_updated(elements[index].value, old[keys[index]], row))
    for key, row in rows.items():
        if row is not None and (written := written_key(keys, key)) not in keys:
            key_node = cst.parse_expression(_text(written))
            value = _updated(*model, row) if model else cst.parse_expression(_text(row))
            gaps[-1:] = _around_new_row(gaps[-1], separator, is_first=not elements)
            elements.append(cst.Element(key_node) if is_set else cst.DictElement(key_node, value))

    if is_set and not elements:
        return cst.parse_expression("set()")
    commas = [
        cst.Comma(getattr(e.comma, "whitespace_before", cst.SimpleWhitespace("")), g)
        for e, g in zip(elements, gaps[1:-1], strict=False)
    ]
    elements = [
        element.with_changes(comma=comma) for element, comma in zip(elements, [*commas, last_comma], strict=False)
    ]
    closing = cst.RightCurlyBrace(gaps[-1]) if elements else cst.RightCurlyBrace()
    return (cst.Set if is_set else cst.Dict)(elements, cst.LeftCurlyBrace(gaps[0]), closing, node.lpar, node.rpar)


def _breaks_line(gap: _Gap) -> bool:
    return isinstance(gap, cst.ParenthesizedWhitespace)


def _joined(before: Any, after: Any, is_first: bool) -> _Gap:
    """The white space where a row was removed. The comment at its end goes with it, and all others stay."""
    if _breaks_line(before) and _breaks_line(after):
        return after.with_changes(first_line=before.first_line, empty_lines=[*before.empty_lines, *after.empty_lines])
    return before if is_first or _breaks_line(before) else after


def _around_new_row(closing: Any, separator: Any, is_first: bool) -> list[_Gap]:
    """The gaps before and after a row added at the end. Comments stay with the rows above."""
    if not _breaks_line(closing):
        return [cst.SimpleWhitespace("") if is_first else separator, closing]
    indent = separator.last_line if _breaks_line(separator) else cst.SimpleWhitespace("    ")
    return [closing.with_changes(last_line=indent), _plain(closing)]
