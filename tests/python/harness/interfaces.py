"""Each public interface as lines, of which a compatible change only adds some."""

import inspect
import re
import subprocess
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def _without_comments(text):
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


def _find(pattern, text):
    return re.findall(pattern, text, re.MULTILINE | re.DOTALL)


def _one_line(text):
    return " ".join(text.split()).replace("( ", "(").replace(", )", ")")


def _members(name, body):
    """With their places, as a struct may only grow at its end."""
    members = [_one_line(member) for member in body.split(";")[:-1]]
    return [f"{name} member {index}: {member}" for index, member in enumerate(members)]


def c(header):
    text = _without_comments(header)
    lines = []
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.DOTALL):
        lines += _members(name, body)
        if "struct_size" not in body:  # It travels in arrays.
            lines.append(f"{name} has {body.count(';')} members")
    lines += re.findall(r"\bWARPLOOM_\w+ = -?\d+|^#define WARPLOOM_\w+ \w*INT.*", text, re.M)
    declarations = re.findall(r"^(?:WARPLOOM_API |(?=typedef [^{;]*;))([^;]*);", text, re.M)
    return lines + [_one_line(declaration) for declaration in declarations]


def cpp(header):
    text = _without_comments(header)
    lines = _find(r"^using [^;]*", text)
    for kind, name, body in _find(r"^(struct|class|enum class) (\w+).*?\{(.*?)^\};", text):
        if kind == "struct":
            lines += _members(name, body)
        elif kind == "class":
            public = body.partition("private:")[0]
            methods = _find(r"^  (\w[^\n;]*?\(.*?\)(?: const)?)\s+[:{]", public)
            lines += [f"{name}: {method}" for method in methods]
        else:
            lines += [f"{name}::{value}" for value in _find(r"\w+ = \w+", body)]
    return [_one_line(line) for line in lines]


def rust(source):
    """As rustfmt lays it out."""
    text = _without_comments(source)
    lines = _find(r"^pub (?:type|fn) [^;{]*", text)
    for names in _find(r"^pub use \w+::([^;]*)", text):
        lines += [f"use {name}" for name in _find(r"\w+", names)]
    item = r"^((?:#\[[^\n]*\n)*)(?:pub ((?:struct|enum) [^{(;]*)|(impl\b[^{]*))"
    for attributes, kind, block, body in _find(item + r"(?:\([^;]*;|\{\}|\{(.*?)^\})", text):
        head = _one_line(kind or block)
        if head.startswith("enum"):
            members = _find(r"^    (\w.*?),$", body)
        else:
            members = _find(r"^    pub (\w+: [^\n]*(?=,$)|(?:async )?fn [^{]*)", body)
        is_open = "non_exhaustive" in attributes or _find(r"^    (?:pub\(crate\) )?\w+: ", body)
        if kind and members and not is_open:  # Callers may spell out all members.
            lines.append(f"{head} has {len(members)} members")
        for derived in _find(r"derive\((.*?)\)", attributes):
            members += derived.split(", ")
        lines += [head] if kind or " for " in head else []
        lines += [f"{head}: {member}" for member in members]
    return [_one_line(line) for line in lines]


def _parameters(name, function):
    """A new parameter with a default adds a line, and any other changes the first."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A native type.
        return [name]
    optional = [p for p in parameters if p.default is not p.empty or "VAR" in p.kind.name]
    marks = {"KEYWORD_ONLY": "=", "POSITIONAL_ONLY": "/"}
    required = ", ".join(
        p.name + marks.get(p.kind.name, "") for p in parameters if p not in optional
    )
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return [f"{'async ' * is_async}{name}({required})"] + [
        f"{name} {'keyword' if p.kind == p.KEYWORD_ONLY else f'parameter {index}'}: "
        + str(p.replace(annotation=p.empty))
        for index, p in enumerate(parameters)
        if p in optional
    ]


def _python_value(name, value):
    if inspect.isfunction(value):
        return _parameters(name, value)
    if not inspect.isclass(value) or isinstance(value, types.GenericAlias):
        return [name]
    fields = {*getattr(value, "__annotations__", ())}
    if issubclass(value, dict):
        return [f"{name}[{field}]" for field in fields]
    lines = _parameters(name, value)
    for field in fields | {*dir(value)}:
        if field[0] != "_" or field in ("__enter__", "__iter__"):
            lines += _python_value(f"{name}.{field}", getattr(value, field, None))
    return lines


def python(module):
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
    ]
    values = {f"{module.__name__}.{name}": getattr(module, name) for name in names}
    return [line for name, value in values.items() for line in _python_value(name, value)]


def flags(warploom, *command):
    """Those that --help shows, with their choices."""
    usage = subprocess.check_output([warploom, *command, "--help"], text=True, timeout=60)
    options, _, subcommands = usage.partition("Subcommands:")
    name = " ".join(["warploom", *command])
    lines = []
    for spellings, kind in re.findall(r"^  (-[\w,{}!-]+)( \S+)?", options, re.M):
        for flag in re.findall(r"(?<![\w-])-[\w-]+", spellings):
            choices = re.search(r"\{(.*)\}", kind)
            lines.append(f"{name} {flag}{' VALUE' * bool(kind)}")
            lines += (
                [f"{name} {flag}={value}" for value in choices[1].split(",")] if choices else []
            )
    for subcommand in re.findall(r"^  (\w+)", subcommands, re.M):
        lines += flags(warploom, *command, subcommand)
    return lines
