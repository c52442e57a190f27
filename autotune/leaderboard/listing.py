"""Tells the user what was found in a submission, what is left alone, and why."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from autotune.core.text import first_few_text
from autotune.errors import InputError
from autotune.launches.launch import EXTENSION
from autotune.leaderboard.parameters import (
    ONLY_ONCE,
    NotTuned,
    kind_of,
    shapes_text,
    value_text,
)
from autotune.leaderboard.submission import Submission
from autotune.leaderboard.tables import (
    as_key,
    numeric_keys,
    written_rows,
)

_MOST_LISTED = 8


def found_lines(submission: Submission) -> list[str]:
    """A listing of each parameter, its line and the shapes that use it; then of what is left alone, and why."""
    lines = [f"Parameters of {submission.path}:", *_table_lines(submission), *_literal_lines(submission)]
    return [*lines, *(f"Not tuned: {reason}." for reason in _passed_over(submission)), *_caveats(submission)]


def _caveats(submission: Submission) -> list[str]:
    pinned = {f" {key.partition('.')[0]} " for _, key in submission.findings.lists}
    caveats = {caveat for seen in submission.findings.own.values() for caveat in seen.caveats}
    return sorted(caveat for caveat in caveats if not any(kernel in caveat for kernel in pinned))


def _table_lines(submission: Submission) -> Iterator[str]:
    findings = submission.findings
    for table in submission.tables:
        node = submission.document.assignments[table.name]
        names = list(table.space.params) if table.space else submission.fields_of(table)
        shown = (submission.display_name(name) for name in names if table.space or name in findings.parameters)
        tuned = ", ".join(dict.fromkeys(shown)) or "no known field"
        where = f"line {node.lineno}"
        if submission.original is not submission.document:
            where = f"to be added, for {', '.join(dict.fromkeys(name.partition('.')[0] for name in names))}"
        yield f"  {table.name} ({where}): {tuned}" + ", for every shape" * (not table.key)
        keys = node.keys if isinstance(node, ast.Dict) and table.key else ()
        line_of = {as_key(submission.document.evaluate(key)): key.lineno for key in keys if key}
        users = defaultdict(list)
        for shape in (findings.own or submission.timed_shapes) if table.key else ():
            if submission.reads(table, shape) and shape not in findings.closed:
                users[line_of.get(table.key_of(shape))].append(shape)
        for line, shapes in users.items():
            yield f"    {f'line {line}' if line else 'a new row'}: for {shapes_text(shapes)}"


def _literal_lines(submission: Submission) -> Iterator[str]:
    by_users = defaultdict(list)
    for key, parameter in submission.findings.parameters.items():
        if literal := submission.literals.get(key):
            lines = " and ".join(
                str(submission.line_of(submission.literals[label].line)) for label in (key, *parameter.tied)
            )
            shown = submission.display_name(key)
            name = f" as {parameter.name}" * (shown == literal.name and parameter.name.lower() != shown.lower())
            is_for_all = parameter.everywhere or parameter.uses.keys() == submission.findings.own.keys()
            users = "every shape" if is_for_all else shapes_text(parameter.uses)
            by_users[users].append(f"{shown}={value_text(literal.value)}{name} (line {lines})")
    for users, parameters in by_users.items():
        yield f"  for {users}:"
        yield f"    {', '.join(parameters)}"


def _passed_over(submission: Submission) -> list[str]:
    """A phrase for each reason to leave literals alone. A dict of which nothing is read is named once."""
    findings, advice = submission.findings, dict[NotTuned, str]()
    read_owners = {each.owner for key, each in submission.literals.items() if key in findings.becomes}
    read_owners |= {submission.literals[label].owner for label in submission.tuned_labels}
    by_reason: dict[NotTuned, dict[str, None]] = defaultdict(dict)
    for key, reason in findings.passed_over.items():
        if not (literal := submission.literals.get(key)):
            by_reason[reason][key] = None
            continue
        name, line = findings.becomes.get(key, literal.name), submission.line_of(literal.line)
        if reason is NotTuned.UNREAD and literal.owner and literal.owner not in read_owners:
            name, line = literal.owner, submission.original.assignments[literal.owner].lineno
        elif reason is NotTuned.UNKNOWN and type(literal.value) is int:
            option = f"--param {name}@{line}={literal.value},{literal.value * 2 or 1}"
            advice.setdefault(reason, f"; if you know some, give them as in `{option}`")
        by_reason[reason][f"{name} (line {line})"] = None
    listed = {why: first_few_text(list(names), _MOST_LISTED) for why, names in by_reason.items()}
    return [f"{names}: {why.value}{advice.get(why, '')}" for why, names in listed.items()]


def _advice_by_text(submission: Submission) -> str:
    """For a file that is not watched: an option that would give it a parameter, if its text shows one."""
    literals = [each for each in submission.literals.values() if not each.is_overridden]
    for name in (name for name in submission.document.assignments if numeric_keys(submission.document, name)):
        rows, own = written_rows(submission.document, name), [each for each in literals if each.owner == name]
        fields = [each.name for each in own if each.row == own[0].row]
        is_named = rows and all(isinstance(row, tuple) and len(row) == len(set(fields)) > 1 for row in rows)
        if is_named and any(kind_of(each.name, each.value) for each in own):
            return f" `--table {name}={','.join(fields)}` would tune that table unwatched."
    for literal in literals:
        if type(literal.value) is int and kind_of(literal.name, literal.value):
            option = f"--param {literal.name}@{literal.line}={literal.value},{literal.value * 2 or 1}"
            return f" If you know that a launch reads it, `{option}` would tune that literal unwatched."
    return ""


def require_parameters(submission: Submission) -> None:
    """Raise an InputError that gives the reasons, if the file has nothing to tune."""
    findings = submission.findings
    if submission.tables or findings.parameters:
        return
    if not findings.own:
        why = " ".join(findings.warnings) or f"{submission.path} was not executed."
        raise InputError(
            f"{why} Its text has no table that can be tuned without watching it.{_advice_by_text(submission)}"
        )
    launches = [launch for seen in findings.own.values() for launch in seen.launches]
    reasons = _passed_over(submission)
    if not launches:
        if ONLY_ONCE in _caveats(submission):
            raise InputError(f"{submission.path} has nothing tuned. {ONLY_ONCE} Does it remember its results?")
        reasons.insert(0, "it launches only torch's operations")
    elif not reasons:
        kernels = first_few_text(list(dict.fromkeys(launch.kernel for launch in launches)), _MOST_LISTED)
        reasons.append(f"it launches {kernels}, and gives them no tile, split or option from a literal of its own")
    if any(EXTENSION in launch.values for launch in launches):
        reasons.append("numbers inside C++ text are not tuned")
    remarks = (remark.rstrip(".") for remark in (*_caveats(submission), *findings.warnings))
    raise InputError(f"{submission.path} has nothing tuned: {'; '.join([*reasons, *remarks])}")
