"""The few machine operations that the CPU loops need and numba does not expose."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from layerwatch._kernels.cpu_formats import DOUBLE, Emitter, each_format, widened


@intrinsic
def load(typing_context: Any, address: Any, index: Any, scalar_class: Any) -> Any:
    """Element `index` of the array of `scalar_class` at `address`."""
    scalar = scalar_class.instance_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_data_type(scalar).as_pointer())
        return builder.load(builder.gep(pointer, [arguments[1]], inbounds=True), align=1)

    return scalar(types.int64, types.int64, scalar_class), generate


@intrinsic
def store(typing_context: Any, address: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_data_type(value).as_pointer())
        builder.store(arguments[2], builder.gep(pointer, [arguments[1]], inbounds=True))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, value), generate


@intrinsic
def reinterpret(typing_context: Any, value: Any, scalar_class: Any) -> Any:
    scalar = scalar_class.instance_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(scalar))

    return scalar(value, scalar_class), generate


@intrinsic
def accumulate(typing_context: Any, total: Any, term: Any) -> Any:
    """A float addition that may be reordered, which lets a sum use vector lanes.

    `fastmath` would also reorder the subtractions that guard against cancellation.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=("reassoc", "nsz"))

    return total(total, total), generate


@intrinsic
def value_at(typing_context: Any, address: Any, index: Any, code: Any) -> Any:
    """Element `index` of a tensor of that dtype, as a float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, index, code = arguments
        emitter, cell = Emitter(context, builder), cgutils.alloca_once_value(builder, DOUBLE(0))
        for each in each_format(builder, code):
            value = builder.extract_element(each.read(emitter, address, index, 1), index.type(0))
            builder.store(widened(builder, value), cell)
        return builder.load(cell)

    return types.float64(types.int64, types.int64, types.int64), generate


@intrinsic
def call_parallel_for(
    typing_context: Any, function: Any, end: Any, grain: Any, work: Any, job: Any
) -> Any:
    """Torch's `torch_parallel_for(0, end, grain, work, job)`, given its address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function, *rest = arguments
        declared = ir.FunctionType(ir.IntType(32), [function.type] * 5)
        pointer = builder.inttoptr(function, declared.as_pointer())
        return builder.call(pointer, [function.type(0), *rest])

    return types.int32(*[types.int64] * 5), generate
