"""A compiler pass that makes each CPU device finish one collective before it starts the next, so that none deadlock.

XLA's CPU runtime starts an operation once its buffers are ready, and a collective blocks its thread until all its
devices have come. The runtime does keep collectives in order, but a loop counts as done with its own as soon as it has
started, and in a program from the persistent cache it is not ordered at all. Devices that then take a collective in
a loop and one beside it in different orders wait for each other, until XLA aborts the process.

So each operation that communicates, or holds one that does, moves into a call that also takes a scalar, the baton, and
hands a copy of it to the next such call. The runtime treats a call as a unit. Other operations stay free to overlap.
The pass runs last of all, where it sees the partitioner's collectives too and nothing can optimize the baton away.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from jax._src import cache_key
from jax.extend.xla import PipelineStage, register_hlo_module_transformation

NAME = "zoo-collective-order-3"  # a part of the persistent cache's keys: a changed pass needs a new number
COLLECTIVES = {"all-gather", "all-reduce", "all-to-all", "collective-broadcast", "collective-permute", "reduce-scatter"}

# JAX hands over an HloModuleProto, but has no class for it. These are the fields that the pass touches, by their
# numbers in XLA's hlo.proto. Protobuf keeps all others as they are. A type in a list is repeated.
FIELDS: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Module": {
        "computations": (3, ["Computation"]),
        "signature": (4, "Signature"),
        "entry_id": (6, "int64"),
        "schedule": (7, "Schedule"),
    },
    "Signature": {"parameters": (1, ["Shape"]), "result": (2, "Shape")},
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, ["Instruction"]),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
    },
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "parameter_number": (9, "int64"),
        "tuple_index": (13, "int64"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "control_predecessor_ids": (37, ["int64"]),
        "called_computation_ids": (38, ["int64"]),
    },
    "Shape": {"element_type": (2, "int64"), "tuple_shapes": (4, ["Shape"]), "layout": (5, "bytes")},
    "Schedule": {"entries": (1, ["Entry"])},
    "Entry": {"computation_id": (1, "int64"), "sequence": (2, "Sequence")},
    "Sequence": {"instruction_ids": (1, ["int64"])},
}
BATON = {"element_type": 8, "layout": b""}  # u32[]
TUPLE = 13


@functools.cache
def order_cpu_collectives() -> None:
    """Apply the pass to all that this process compiles for CPU from now on. It leaves programs for one device alone."""
    register_hlo_module_transformation(_ordered, name=NAME, stage=PipelineStage.POST_SCHEDULER, platforms="cpu")
    # JAX's keys know nothing of added passes, so a cache would go on serving programs that can deadlock.
    others = cache_key.custom_hook
    cache_key.custom_hook = lambda: others() + NAME


def _ordered(serialized: bytes) -> bytes | None:
    module = _module_type().FromString(serialized)
    sequences = {entry.computation_id: entry.sequence.instruction_ids for entry in module.schedule.entries}
    new_ids = itertools.count(max(computation.id for computation in module.computations) + 1)
    communicating: set[int] = set()
    computations = []  # XLA lists each before its callers

    for computation in module.computations:
        turns = {
            instruction.id
            for instruction in computation.instructions
            if instruction.opcode in COLLECTIVES or not communicating.isdisjoint(instruction.called_computation_ids)
        }
        if turns:
            communicating.add(computation.id)
        if len(turns) > 1:
            callees = _pass_baton(computation, sequences[computation.id], turns, new_ids)
            for callee in callees:
                order = [instruction.id for instruction in callee.instructions]
                module.schedule.entries.add(computation_id=callee.id, sequence={"instruction_ids": order})
            computations += callees
        computations.append(computation)

    if len(computations) == len(module.computations):
        return None
    entry = next(each for each in computations if each.id == module.entry_id)
    _keep_memory_kinds(entry, sequences[entry.id], module.signature)
    del module.computations[:]
    module.computations.extend(computations)
    return module.SerializeToString()


def _keep_memory_kinds(entry: Any, sequence: Any, signature: Any) -> None:
    """XLA takes the new signature from the parameters and the root, which do not say that an array is on the host.

    Values that share a buffer must be of one kind, so such an array is copied on its way in and on its way out.
    """
    by_id = {instruction.id: instruction for instruction in entry.instructions}
    ids = itertools.count(max(by_id) + 1)
    del entry.instructions[:]
    add = functools.partial(_add, entry, ids)
    for instruction in (by_id[id] for id in sequence):
        number = instruction.parameter_number
        if instruction.opcode == "parameter" and instruction.shape.layout != signature.parameters[number].layout:
            on_host = entry.instructions.add()
            on_host.CopyFrom(instruction)
            on_host.id = next(ids)
            on_host.shape.CopyFrom(signature.parameters[number])
            add("copy", instruction.shape, [on_host]).id = instruction.id
            continue
        if instruction.id == entry.root_id and instruction.opcode == "tuple":
            for index, shape in enumerate(signature.result.tuple_shapes):
                if instruction.shape.tuple_shapes[index].layout != shape.layout:
                    instruction.operand_ids[index] = add("copy", shape, [by_id[instruction.operand_ids[index]]]).id
            instruction.shape.CopyFrom(signature.result)
        entry.instructions.append(instruction)
        if instruction.id == entry.root_id and instruction.shape.layout != signature.result.layout:
            entry.root_id = add("copy", signature.result, [instruction]).id
    sequence[:] = [instruction.id for instruction in entry.instructions]


def _pass_baton(computation: Any, sequence: Any, turns: set[int], new_ids: Iterator[int]) -> list[Any]:
    """Replace the instructions in `turns` by a chain of calls, in the schedule's order. Returns what they call."""
    by_id = {instruction.id: instruction for instruction in computation.instructions}
    ids = itertools.count(max(by_id) + 1)
    del computation.instructions[:]
    add = functools.partial(_add, computation, ids)
    baton = add("replica-id", BATON)  # any scalar would do
    callees = []
    for instruction in (by_id[id] for id in sequence):
        if instruction.id not in turns:
            computation.instructions.append(instruction)
            continue
        operands = [*(by_id[id] for id in instruction.operand_ids), baton]
        callee = type(computation)(name=f"in_turn.{instruction.name}", id=next(new_ids))
        root = _fill(callee, instruction, operands)
        call = add("call", root.shape, operands, called_computation_ids=[callee.id])
        result = add("get-tuple-element", instruction.shape, [call], tuple_index=0)
        result.id = instruction.id  # so that its users need no change
        baton = add("get-tuple-element", BATON, [call], tuple_index=1)
        callees.append(callee)
    sequence[:] = [instruction.id for instruction in computation.instructions]
    return callees


def _fill(callee: Any, instruction: Any, operands: list[Any]) -> Any:
    """Make `callee` return the instruction's result, and a copy of its last operand, the baton. Returns its root."""
    ids = itertools.count(callee.id << 32)  # an instruction's id begins with its computation's
    add = functools.partial(_add, callee, ids)
    *inputs, baton = (add("parameter", x.shape, parameter_number=number) for number, x in enumerate(operands))
    moved = callee.instructions.add()
    moved.CopyFrom(instruction)
    moved.id = next(ids)
    moved.operand_ids[:] = [x.id for x in inputs]
    moved.ClearField("control_predecessor_ids")  # the schedule has honoured them
    results = [moved, add("copy", BATON, [baton])]
    root = add("tuple", {"element_type": TUPLE, "tuple_shapes": [x.shape for x in results]}, results)
    callee.root_id = root.id
    return root


def _add(
    computation: Any, ids: Iterator[int], opcode: str, shape: Any, operands: Sequence[Any] = (), **fields: Any
) -> Any:
    id = next(ids)
    operand_ids = [operand.id for operand in operands]
    name = f"{opcode}.turn{computation.id}.{id % 2**32}"
    return computation.instructions.add(name=name, opcode=opcode, shape=shape, id=id, operand_ids=operand_ids, **fields)


@functools.cache
def _module_type() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="hlo_subset.proto")
    for message_name, fields in FIELDS.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind, label = (declared, "LABEL_OPTIONAL") if isinstance(declared, str) else (declared[0], "LABEL_REPEATED")
            typed = {"type_name": kind} if kind in FIELDS else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=name, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["Module"]
