"""Runs a pickle's opcodes on inert stand-ins, within a budget.

Python's own unpickler cannot be made safe by overriding `find_class`: a few hundred bytes make it
hang, crash or take gigabytes. This one imports nothing, calls nothing and hashes only scalars.
"""

import codecs
import re
import struct
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from pathlib import Path
from typing import Any

from modinspect.formats import fast_path, limits
from modinspect.formats.inert import Global, Object, Persistent, StateDict
from modinspect.formats.limits import BadFile, damaged, too_large
from modinspect.formats.operands import (
    COUNTED,
    ESCAPED,
    LONG_STRING,
    UNFRAMED,
    Window,
    extend,
    old_text,
    pop_to_mark,
    safe_key,
    set_items,
)
from modinspect.formats.spans import Span

_UINT4, _INT4 = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from
_FLOAT8 = struct.Struct(">d").unpack_from
_SLOW_STEPS = 4  # an opcode counts as more steps the longer it takes
_MANY_TENSORS = 2000  # fewer do not repay the compiling of a second pattern
_BATCH = range(20_000)  # steps between two looks at the budget

_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}
_RECONSTRUCTORS = ("copyreg._reconstructor", "copyreg.__newobj__", "copyreg.__newobj_ex__")


class Unpickler:
    """Reads the pickles of one file. `globals` gathers every name that they would import."""

    def __init__(self) -> None:
        self.room = 0  # the bytes on disk, which bound how many tensors there can really be
        self.files: list[Path] = []
        self.protocols: set[int] = set()  # 1 for a pickle that is too old to state its own
        self.storages: list[Persistent] = []
        self.globals: dict[str, None] = {}
        self.embedded: list[Object] = []  # calls that would unpickle their argument
        self._steps = self._objects = self._tensors = self._protocol = self._short_runs = 0

    def read(self, span: Span) -> Any:
        return self.load(span, 0)[0]

    def load(self, span: Span, at: int) -> tuple[Any, int]:
        """The value of the pickle that starts at `at`, and where it ends."""
        try:
            return self._run(Window(span, at))
        except (IndexError, KeyError, ValueError, TypeError, AttributeError, struct.error) as error:
            raise damaged("its pickle is malformed or cut short") from error

    def _run(self, window: Window) -> tuple[Any, int]:
        # One loop on local variables, commonest opcodes first: it runs millions of times.
        stack: list[Any] = []
        marks: list[int] = []
        memo = fast_path.Memo()
        push, pop = stack.append, stack.pop
        data = window.data
        at = stop = self._protocol = 0
        self._in_runs = True
        while True:
            made, slow = -len(memo), 0  # so that what the memo gains is counted
            for step in _BATCH:
                if at >= stop:
                    at, stop = window.advance(at)
                    data = window.data
                op = data[at]
                at += 1
                if op == 0x72:  # LONG_BINPUT
                    memo[_UINT4(data, at)[0]] = stack[-1]
                    at += 4
                elif op == 0x68:  # BINGET
                    push(memo[data[at]])
                    at += 1
                elif op == 0x4B:  # BININT1
                    push(data[at])
                    at += 1
                elif op == 0x94:  # MEMOIZE
                    if memo.runs:
                        memo.fill()
                    memo[len(memo)] = stack[-1]
                elif op == 0x47:  # BINFLOAT
                    push(_FLOAT8(data, at)[0])
                    at += 8
                elif op == 0x4A:  # BININT
                    push(_INT4(data, at)[0])
                    at += 4
                elif op == 0x4D:  # BININT2
                    push(data[at] | data[at + 1] << 8)
                    at += 2
                elif op == 0x6A:  # LONG_BINGET
                    push(memo[_UINT4(data, at)[0]])
                    at += 4
                elif op in _CONSTANTS:
                    push(_CONSTANTS[op])
                elif op == 0x71:  # BINPUT
                    memo[data[at]] = stack[-1]
                    at += 1
                elif op == 0x28:  # MARK
                    twice = data[at] == 0x28 and window.frame_end == UNFRAMED
                    if twice and (match := fast_path.TENSOR.match(data, at)):
                        earlier = len(self.storages)
                        at = self._run_tensors(match, stack, memo)
                        made += 4 * (len(self.storages) - earlier)
                        if len(self.storages) > earlier + 1:
                            break  # to look at the budget
                    else:
                        marks.append(len(stack))
                        slow += twice
                else:
                    made += 1
                    if op == 0x58 and (size := _UINT4(data, at)[0]) < LONG_STRING:  # BINUNICODE
                        at += 4 + size
                        push(data[at - size : at].decode("utf-8", ESCAPED))
                    elif op == 0x8C:  # SHORT_BINUNICODE
                        start, at = at + 1, at + 1 + data[at]
                        push(data[start:at].decode("utf-8", ESCAPED))
                    elif op == 0x74:  # TUPLE
                        mark = marks.pop()
                        stack[mark:] = [tuple(stack[mark:])]
                    elif op == 0x52:  # REDUCE
                        args = pop()
                        stack[-1] = self._call(stack[-1], args)
                        slow += 2
                    elif op == 0x86:  # TUPLE2
                        second = pop()
                        stack[-1] = (stack[-1], second)
                    elif op == 0x85:  # TUPLE1
                        stack[-1] = (stack[-1],)
                    elif op == 0x7D:  # EMPTY_DICT
                        push({})
                    elif op == 0x5D or op == 0x8F:  # EMPTY_LIST, EMPTY_SET
                        push([])
                    elif op == 0x51:  # BINPERSID
                        stack[-1] = Persistent(stack[-1])
                        self.storages.append(stack[-1])
                    elif op == 0x2E:  # STOP
                        window.leave_frame(at)
                        if window.frame_end != UNFRAMED:
                            raise damaged("its pickle ends inside a frame")
                        self._charge(step + slow, made + len(memo))
                        self.protocols.add(self._protocol or 1)
                        return stack[-1], window.start + at
                    else:
                        slow += _SLOW_STEPS
                        if op == 0x95 and window.frame_end == UNFRAMED:  # FRAME
                            at = stop = window.enter_frame(at)
                            slow += _SLOW_STEPS
                        elif op in COUNTED:
                            value, at = window.counted(op, at)
                            push(value)
                        elif not self._assemble(op, stack, marks):
                            at = self._parse(op, window, at, stack, marks, memo)
                            slow += _SLOW_STEPS
            self._charge(step + slow, made + len(memo))

    def _run_tensors(self, match: re.Match[bytes], stack: list[Any], memo: fast_path.Memo) -> int:
        """The one that has matched and, in a large file, the named ones that follow it."""
        stack[-1], storage = fast_path.run(match, stack[-1], memo, self._call)
        self.storages.append(storage)
        earlier = len(self.storages)
        if earlier < _MANY_TENSORS or not self._in_runs:
            return match.end()
        end = fast_path.run_items(match.string, match.end(), stack, memo, self.storages)
        self._tensors += len(self.storages) - earlier
        # A run has a cost of its own, which a few tensors do not repay.
        self._short_runs += 1 if len(self.storages) - earlier < 4 else -1
        self._in_runs = end is not None and self._short_runs < 50
        return end or match.end()

    def _charge(self, steps: int, objects: int) -> None:
        self._steps += steps
        self._objects += objects
        if self._tensors > limits.MAX_TENSORS:
            raise too_large("tensors", limits.MAX_TENSORS)
        # Only tensors without values have no storage.
        tensors = min(self._tensors, self.room // 40, 2 * len(self.storages) + 5000)
        if self._steps > limits.PICKLE_STEPS + limits.STEPS_PER_TENSOR * tensors:
            raise too_large("pickle steps besides its tensors", limits.PICKLE_STEPS)
        if self._objects > limits.PICKLE_OBJECTS + limits.OBJECTS_PER_TENSOR * tensors:
            raise too_large("pickled objects besides its tensors", limits.PICKLE_OBJECTS)

    def _call(self, maker: Any, args: Any) -> Any:
        if type(maker) is Persistent and maker.id[0] == "module":
            maker = maker.id[1]  # the old format keeps a module's source beside its class
        name = maker.name if type(maker) is Global else "object"
        if type(args) is not tuple:
            args = (args,)
        if name.startswith("torch._utils._rebuild"):
            self._tensors += len(args) > 2
            return Object(name, args)
        if name == "collections.OrderedDict":
            if not args:
                return StateDict()
            self._charge(len(args[0]), len(args[0]))
            return StateDict((safe_key(key), value) for key, value in args[0])  # from Python 2
        if name in _RECONSTRUCTORS:
            return _reconstruct(self._call(args[0], ()), args[1:])
        if name.startswith("torch.jit._pickle.") and isinstance(args[0], list | dict):
            return args[0]  # a container, with a note of its type
        call = Object(name, args)
        if name == "torch.storage._load_from_bytes":
            self.embedded.append(call)
        return call

    def _assemble(self, op: int, stack: list[Any], marks: list[int]) -> bool:
        """The opcodes without an argument. False if `op` is not one of them."""
        match op:
            case 0x75:  # SETITEMS
                items = pop_to_mark(stack, marks)
                set_items(stack[-1], items)
            case 0x73:  # SETITEM
                value, key = stack.pop(), stack.pop()
                set_items(stack[-1], [key, value])
            case 0x65 | 0x90:  # APPENDS, ADDITEMS
                items = pop_to_mark(stack, marks)
                extend(stack[-1], items)
            case 0x61:  # APPEND
                value = stack.pop()
                extend(stack[-1], [value])
            case 0x62:  # BUILD
                state = stack.pop()
                if type(stack[-1]) in (Object, StateDict):
                    stack[-1].state = state
            case 0x81 | 0x92:  # NEWOBJ, NEWOBJ_EX
                if op == 0x92:
                    stack.pop()
                args = stack.pop()
                stack[-1] = self._call(stack[-1], args)
            case 0x87:  # TUPLE3
                third, second = stack.pop(), stack.pop()
                stack[-1] = (stack[-1], second, third)
            case 0x6C | 0x91:  # LIST, FROZENSET
                stack.append(pop_to_mark(stack, marks))
            case 0x64:  # DICT
                items = pop_to_mark(stack, marks)
                stack.append({})
                set_items(stack[-1], items)
            case 0x6F:  # OBJ
                maker, *rest = pop_to_mark(stack, marks)
                stack.append(self._call(maker, tuple(rest)))
            case 0x93:  # STACK_GLOBAL
                name, module = stack.pop(), stack.pop()
                stack.append(self._global(module, name))
            case 0x30:  # POP, which takes a mark if that is on top
                (marks if marks and marks[-1] == len(stack) else stack).pop()
            case 0x31:  # POP_MARK
                pop_to_mark(stack, marks)
            case 0x32:  # DUP
                stack.append(stack[-1])
            case _:
                return False
        return True

    def _parse(
        self,
        op: int,
        window: Window,
        at: int,
        stack: list[Any],
        marks: list[int],
        memo: dict[int, Any],
    ) -> int:
        """The protocol, and the opcodes whose argument is a line of text."""
        if op == 0x80:  # PROTO
            self._protocol = window.data[at]
            if self._protocol > 5:
                raise ValueError
            return at + 1
        if op in (0x82, 0x83, 0x84):
            raise BadFile("names a class by an extension code, so what it would run is unknown.")
        if op not in b"ciILFSVgpP":
            raise damaged(f"its pickle has the unknown opcode {op:#04x}")
        line, at = window.line(at)
        match chr(op):
            case "c" | "i":  # GLOBAL, INST
                name, at = window.line(at)
                found = self._global(line.decode(), name.decode())
                stack.append(
                    found if op == 0x63 else self._call(found, tuple(pop_to_mark(stack, marks)))
                )
            case "I" if line in (b"00", b"01"):
                stack.append(line == b"01")
            case "I" | "L":
                stack.append(int(line.removesuffix(b"L")))
            case "F":
                stack.append(float(line))
            case "S":
                stack.append(old_text(codecs.escape_decode(line[1:-1])[0]))
            case "V":
                stack.append(line.decode("raw-unicode-escape").encode("utf-8", ESCAPED).decode())
            case "g":
                stack.append(memo[int(line)])
            case "p" if 0 <= int(line) < 1 << 32:
                memo[int(line)] = stack[-1]
            case "P":
                stack.append(Persistent(line))
            case _:
                raise ValueError
        return at

    def _global(self, module: Any, name: Any) -> Global:
        if type(module) is not str or type(name) is not str:
            raise BadFile("computes the name of what it imports, so what it would run is unknown.")
        if len(module) + len(name) > limits.MAX_NAME_LENGTH:
            raise too_large("characters in a name", limits.MAX_NAME_LENGTH)
        if self._protocol < 3:
            module, name = NAME_MAPPING.get(
                (module, name), (IMPORT_MAPPING.get(module, module), name)
            )
        found = Global(f"{module}.{name}")
        self._objects += 1 + len(found.name) // 64
        self.globals[found.name] = None
        return found


def _reconstruct(made: Any, args: tuple[Any, ...]) -> Any:
    """Protocol 1 passes the contents of a dict, list or tuple subclass as a last argument."""
    if type(made) is Object:
        made.args = args[-1] if args and type(args[-1]) is tuple else ()
        if args and type(args[-1]) is dict:
            made.items = args[-1]
        elif args and type(args[-1]) is list:
            made.elements = args[-1]
    return made
