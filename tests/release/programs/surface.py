"""surface.py [NAMES]: describes the public interface as JSON, one fact for each key.

NAMES is a file of the names to describe in each module. By default they are found here.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import typer

import nndriver.cli
import nndriver.v1

MODULES = [
    "nndriver",
    "nndriver.hal",
    "nndriver.hal.ndk",
    "nndriver.runtime.backend",
    "nndriver.graph.ir",
    "nndriver.operators.attributes",
    "nndriver.limits",
]
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")
PLAIN = (bool, int, float, str, bytes, tuple, type(None))


def public_names(module):
    if module.__name__ == "nndriver.limits":
        return ["Limits", "applied"]
    return getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (
            getattr(value, "__module__", "") == module.__name__
            or (name.isupper() and not inspect.isclass(value))
            or name in ("Progress", "Pair")  # Aliases of types.
        )
    ]


def plain(value):
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, PLAIN):
        return value if isinstance(value, int | float) else repr(value)
    return "an object"


def parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": plain(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def describe(path, value):
    if inspect.isclass(value):
        yield from describe_class(path, value)
    elif inspect.isroutine(value) and callable(value):
        yield f"{path}()", parameters(value)
        yield f"{path} is async", inspect.iscoroutinefunction(value)
    else:
        yield path, plain(value)


def describe_class(path, kind):
    for base in kind.__mro__[1:]:
        if base.__module__ in ("builtins", "enum") or hasattr(nndriver, base.__name__):
            yield f"{path} extends {base.__name__}", True
    if issubclass(kind, enum.Enum):
        yield from ((f"{path}.{name}", plain(each)) for name, each in kind.__members__.items())
        return
    if inspect.isfunction(kind.__init__) and not inspect.isabstract(kind):
        yield f"{path}()", parameters(kind)
    if kind.__name__ in ("Backend", "Workload", "DeviceTensor"):  # Others subclass these.
        yield f"{path} requires", sorted(kind.__abstractmethods__)
    if dataclasses.is_dataclass(kind):
        yield from ((f"{path}.{each.name}", "an object") for each in dataclasses.fields(kind))
    for base in kind.__mro__:
        if not base.__module__.startswith("nndriver"):
            continue
        for name in (*vars(base), *vars(base).get("__annotations__", ())):
            is_field = name in getattr(kind, "__dataclass_fields__", ())
            if (not name.startswith("_") or name in PROTOCOLS) and not is_field:
                yield from describe(f"{path}.{name}", getattr(kind, name, object()))


def describe_command(path, command):
    yield path, True
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        facts = {"required": each.required, "values": each.nargs, "repeats": each.multiple}
        facts |= {"flag": getattr(each, "is_flag", False), "default": plain(each.default)}
        names = [arguments.index(each)] if each in arguments else each.opts + each.secondary_opts
        for name in names:
            yield f"{path} {name}", facts
            if isinstance(each.default, enum.Enum):
                yield from ((f"{path} {name} {x.value}", True) for x in type(each.default))
    yield f"{path} requires", sum(each.required for each in command.params)
    for name, inner in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", inner)


def describe_proto(file):
    for service in file.services_by_name.values():
        for each in service.methods:
            types = each.input_type.full_name, each.output_type.full_name
            yield each.full_name, [*types, each.client_streaming, each.server_streaming]
    yield from describe_types(file.message_types_by_name, file.enum_types_by_name)


def describe_types(messages, enums):
    for kind in enums.values():
        yield from ((f"{kind.full_name}.{each.name}", each.number) for each in kind.values)
    for message in messages.values():
        yield message.full_name, True
        for each in message.fields:
            inner, oneof = each.message_type or each.enum_type, each.containing_oneof
            facts = [each.number, inner.full_name if inner else each.type, each.is_repeated]
            yield each.full_name, [*facts, each.has_presence, oneof and oneof.name]
        yield from describe_types(message.nested_types_by_name, message.enum_types_by_name)


modules = {name: importlib.import_module(name) for name in MODULES}
names = {name: public_names(module) for name, module in modules.items()}
if sys.argv[1:]:
    names = json.loads(Path(sys.argv[1]).read_text())
python, protos = {}, {}
for path, module in modules.items():
    for name in filter(lambda name: hasattr(module, name), names[path]):
        python |= describe(f"{path}.{name}", getattr(module, name))
for found in pkgutil.iter_modules(nndriver.v1.__path__, "nndriver.v1."):
    if found.name.endswith("_pb2"):
        protos |= describe_proto(importlib.import_module(found.name).DESCRIPTOR)
commands = dict(describe_command("nndriver", typer.main.get_command(nndriver.cli.app)))
print(json.dumps({"names": names, "python": python, "commands": commands, "protos": protos}))
